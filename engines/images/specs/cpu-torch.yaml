# What both CPU sets extend.
format: 1
pythons: ["3.11", "3.12"]
torch: torch==2.13.0
torch_build: cpu
# With torch, so that it is the CPU's build wherever torch's source has one.
resolved: [torchvision==0.28.0]
steps:
  # A site may have only its build for CUDA, whose compiled operators do not load beside this torch. Its import then
  # fails on two lines that serve only torch.compile of object detection, and transformers' models fail with it.
  - name: torchvision's import without its compiled operators
    run:
      - file=$(python -c 'import site; print(site.getsitepackages()[0])')/torchvision/_meta_registrations.py
      - sed -i -E '/^@torch.library.register_fake\("torchvision::q?nms"\)$/d' "$file"
      - python -m compileall -q "$file"
imports:
  - ray
  - torch
  - torchvision
  - triton
  - megatron.core
  - math_verify
  # `import transformers` loads none of its parts.
  - transformers.models.auto.modeling_auto
  - transformers.models.auto.processing_auto
  - transformers.models.llama.modeling_llama
