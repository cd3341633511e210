# What both CUDA sets extend. The default index's builds are for CUDA 13, which needs driver 580.
format: 1
pythons: ["3.11", "3.12"]
torch: torch==2.11.0
# The lock has a later one than torch declares.
excluded: [nvidia-cublas]
tools:
  - name: the CUDA 13 toolkit, with which the generators compile kernels as they start
    check: nvcc --version | grep 'release 13\.'
    fix: Install it, and put its bin folder on PATH
  - name: a C++ compiler
    check: c++ --version
    fix: Install g++
  - name: Python's header files
    check: python -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
    fix: Install python3-dev
build_variables:
  # The wheels have the headers of the very libraries that torch loads, cuDNN's too.
  NVTE_BUILD_USE_NVIDIA_WHEELS: "1"
  # Each job of the compiler takes up to 3 GB.
  MAX_JOBS: >-
    ${MAX_JOBS:-$(awk -v n=$(nproc) '/MemTotal/ { m = int($2 / 4e6) + 1; print (m < n ? m : n) }' /proc/meminfo)}
compiled:
  # It holds no kernels, and so suits every GPU. Its setup first looks for a wheel that NVIDIA has built.
  - name: Transformer Engine's extension for torch
    run:
      # uv keeps what it has compiled. The setting only ties that to this torch.
      - uv pip install --no-deps --no-build-isolation --config-settings=torch=2.11.0 transformer-engine-torch==2.16.1
      # torch first: by itself, Transformer Engine would load the toolkit's older cuBLAS.
      - python -c 'import torch, transformer_engine.pytorch, megatron.core'
    installs: [transformer-engine-torch==2.16.1]
imports:
  - ray
  - torch
  - torchvision
  - pyarrow
  - pydantic
  - scipy
  - math_verify
  # `import transformers` loads none of its parts.
  - transformers.models.auto.modeling_auto
  - transformers.models.auto.processing_auto
  - transformers.models.llama.modeling_llama
known_good: [torch, transformer-engine, ray, megatron-core, transformers]
container:
  base: docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04
  system_packages: [python3, python3-pip, python3-dev, git, libnuma1, procps, wget]
