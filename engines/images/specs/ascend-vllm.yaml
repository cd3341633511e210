# What the Ascend sets with vLLM extend: CANN 9.1.0 with vllm-ascend 0.23.0, as in its own image and in verl's.
format: 1
extends: [ascend.yaml]
pythons: ["3.12"]
torch: torch==2.10.0
resolved: [torchvision==0.25.0, torchaudio==2.10.0]
# OpenCV declares NumPy 2, and is built to work with both.
pinned: [vllm==0.23.0, opencv-python-headless==4.13.0.92]
lock: ascend-vllm.txt
# An index's release would overwrite the one below.
excluded: [triton-ascend]
steps:
  - name: triton-ascend
    download: https://github.com/triton-lang/triton-ascend/releases/download/v3.2.2/triton_ascend-3.2.2-cp312-cp312-manylinux_2_27_{platform}.manylinux_2_28_{platform}.whl
    run: [uv pip install --no-deps ./*.whl]
    installs: [triton-ascend==3.2.2]
known_good: [vllm, vllm-ascend]
