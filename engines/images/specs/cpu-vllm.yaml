# Megatron-core and vLLM without an accelerator.
format: 1
extends: cpu-torch.yaml
lock: cpu-vllm.txt
steps:
  # The default index has only the build for CUDA.
  - name: vLLM's own build for CPUs
    download: https://github.com/vllm-project/vllm/releases/download/v0.29.0/vllm-0.29.0+cpu-cp38-abi3-manylinux_2_34_{platform}.whl
    run: [uv pip install --no-deps ./*.whl]
    installs: [vllm==0.29.0]
known_good: [torch, ray, vllm, megatron-core, transformers]
container:
  base: docker.io/library/debian:bookworm-slim
  # KubeRay's probes call wget, and vLLM asks lscpu for the cores.
  system_packages: [python3, python3-pip, ca-certificates, curl, libnuma1, procps, util-linux, wget]
