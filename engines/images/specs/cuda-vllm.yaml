# NVIDIA GPUs with vLLM: the default index's builds, which are for CUDA 13, and the trainers of cuda.yaml.
format: 1
extends: cuda-torch.yaml
resolved:
  - vllm==0.23.0
  - transformers==5.12.1
  - megatron-core==0.16.1
  - ray[default]==2.61.0
  # Reprise's own engine code
  - httpx
  - math-verify==0.9.0
  - psutil
  - pyarrow
  - pydantic
  - safetensors
  - scipy
  # What the steps build with
  - ninja
  - pybind11
  - setuptools
  - wheel
excluded: [nvidia-cublas]  # a step installs it
steps:
  # Transformer Engine's wheel for CUDA 13 calls a function that torch's cuBLAS 13.1 lacks.
  - name: cuBLAS
    run: [uv pip install --no-deps nvidia-cublas==13.4.1.1]
  - name: flash-attn
    run: [uv pip install --no-deps --no-build-isolation flash-attn==2.8.3]
    installs: [flash-attn==2.8.3]
  - name: Transformer Engine
    run:
      - >-
        uv pip install --no-build-isolation -c pins.txt --excludes=excluded.txt
        'transformer-engine[pytorch,core-cu13]==2.16.1'
    installs: [transformer-engine==2.16.1]
known_good: [torch, transformer-engine, flash-attn, ray, vllm, megatron-core, transformers]
container:
  base: docker.io/nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04
  system_packages: [python3, python3-pip, python3-dev, git, libnuma1, procps, wget]
