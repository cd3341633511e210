# What both CUDA sets extend.
format: 1
pythons: ["3.11", "3.12"]
torch: torch==2.11.0
build_variables:
  # Each job of flash-attn's compiler takes about 8 GB.
  MAX_JOBS: ${MAX_JOBS:-$(awk '/MemTotal/ { print int($2 / 9e6) + 1 }' /proc/meminfo)}
# The engines want the driver at import, so they are checked by their releases alone.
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
