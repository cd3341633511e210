# Ascend A3 (910C): CANN 9.0.0 with SGLang 0.5.15, the set of Relax's image without its patches.
# The host needs driver 25.5.1.
format: 1
extends: [ascend.yaml]
pythons: ["3.11"]
torch: torch==2.9.0
resolved: [torchvision==0.24.0]
pinned: [sglang==0.5.15]
lock: ascend-a3.txt
# An index's release would overwrite the one below.
excluded: [triton-ascend]
scripts:
  - /usr/local/Ascend/cann-9.0.0/share/info/ascendnpu-ir/bin/set_env.sh
steps:
  - name: triton-ascend
    download: https://gitcode.com/Ascend/triton-ascend/releases/download/v3.2.1/triton_ascend-3.2.1-cp311-cp311-manylinux_2_27_{platform}.manylinux_2_28_{platform}.whl
    run: [uv pip install --no-deps ./*.whl]
    installs: [triton-ascend==3.2.1]
  # The releases for CANN 9.0.0 are built against torch 2.10.
  - name: sgl-kernel-npu 2026.7.2 for A3 and torch 2.9
    wheels: [sgl-kernel-npu, torch-memory-saver, deep-ep]
    run:
      # deep_ep imports its extension by a top-level name.
      - cd "$(python -c 'import site; print(site.getsitepackages()[0])')"
      - ln -sf deep_ep/deep_ep_cpp*.so .
known_good: [sglang]
container:
  base: quay.io/ascend/cann:9.0.0-a3-ubuntu22.04-py3.11
