# NVIDIA GPUs: the set of slime's image, on SGLang's own image, with stock SGLang and Megatron-core.
# The image has CUDA 12.9. A virtual environment takes the default index's builds, which are for CUDA 13.
format: 1
extends: cuda-torch.yaml
in_base: [sglang==0.5.15.post1, transformers==5.12.1]
resolved:
  - megatron-core==0.16.1
  - ray[default]==2.61.0
  - numpy==1.26.4
  - scipy==1.17.1
  - pyarrow==25.0.1  # later ones refuse NumPy 1 at import, and do not declare it
  # Reprise's own engine code
  - httpx
  - math-verify==0.9.0
  - psutil
  - pydantic
  - safetensors
  # What the steps build with
  - ninja
  - pybind11
  - setuptools
  - wheel
excluded:
  - flash-attn-4  # it has the same module as flash-attn 2, which training needs
  - nvidia-cublas  # CUDA 13's; a step installs it
steps:
  # Transformer Engine's wheel for CUDA 13 calls a function that torch's cuBLAS 13.1 lacks.
  - name: cuBLAS
    only: virtualenv
    run: [uv pip install --no-deps nvidia-cublas==13.4.1.1]
  - name: flash-attn
    run:
      - uv pip uninstall flash-attn-4
      - uv pip install --no-deps --no-build-isolation flash-attn==2.8.3
    installs: [flash-attn==2.8.3]
  - name: Transformer Engine
    only: image
    run:
      - >-
        uv pip install --no-build-isolation -c pins.txt --excludes=excluded.txt
        'transformer-engine[pytorch,core-cu12]==2.16.1'
    installs: [transformer-engine==2.16.1]
  - name: Transformer Engine
    only: virtualenv
    run:
      - >-
        uv pip install --no-build-isolation -c pins.txt --excludes=excluded.txt
        'transformer-engine[pytorch,core-cu13]==2.16.1'
known_good: [torch, transformer-engine, flash-attn, ray, sglang, megatron-core, transformers]
container:
  base: docker.io/lmsysorg/sglang:v0.5.15.post1-cu129
  system_packages: [git, procps, wget]
