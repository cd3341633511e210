# Ascend A2 (910B): CANN 8.5.0 with SGLang 0.5.10, the set of verl's image for them. The host needs driver 25.3.RC1.
format: 1
extends: [ascend.yaml]
pythons: ["3.11"]
torch: torch==2.8.0
resolved: [torchvision==0.23.0]
pinned: [sglang==0.5.10]
lock: ascend-a2.txt
steps:
  # SGLang's own choice. With verl's older one it cannot import its models, and falls back to transformers' in silence.
  - name: SGLang's kernels
    download: https://github.com/sgl-project/sgl-kernel-npu/releases/download/2026.03.10.rc1/sgl-kernel-npu-2026.03.10.rc1-torch2.8.0-py311-cann8.5.0-910b-{platform}.zip
    run:
      - unzip -q ./*.zip
      - uv pip install --no-deps ./torch_memory_saver*.whl ./sgl_kernel_npu*.whl ./deep_ep*.whl
      # deep_ep imports its extension by a top-level name.
      - cd "$(python -c 'import site; print(site.getsitepackages()[0])')"
      - ln -sf deep_ep/deep_ep_cpp*.so .
known_good: [sglang]
container:
  base: swr.cn-south-1.myhuaweicloud.com/ascendhub/cann:8.5.0-910b-ubuntu22.04-py3.11
