# Megatron-core and SGLang without an accelerator.
format: 1
extends: cpu-torch.yaml
pinned: [sglang==0.5.21]
lock: cpu.txt
# SGLang imports only after the adaptor for CPUs, and is checked by its release alone.
known_good: [torch, ray, sglang, megatron-core, transformers]
container:
  base: docker.io/library/debian:bookworm-slim
  # KubeRay's probes call wget, and SGLang's kernels are compiled as it starts.
  system_packages: [python3, python3-pip, python3-dev, g++, libnuma1, libsndfile1, procps, wget]
