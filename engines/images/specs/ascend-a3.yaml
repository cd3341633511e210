# Ascend A3 (910C): CANN 9.0.0 with SGLang 0.5.15, on the torch that SGLang's kernels are published for.
# The host needs driver 25.5.1.
format: 1
extends: [ascend.yaml]
pythons: ["3.11"]
torch: torch==2.10.0
resolved: [torchvision==0.25.0]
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
  - name: SGLang's kernels
    download: https://github.com/sgl-project/sgl-kernel-npu/releases/download/2026.7.2/sgl-kernel-npu-2026.7.2-torch2.10.0-py311-cann9.0.0-a3-{platform}.zip
    run:
      - unzip -q ./*.zip
      - uv pip install --no-deps ./torch_memory_saver*.whl ./sgl_kernel_npu*.whl ./deep_ep*.whl
      # deep_ep imports its extension by a top-level name.
      - cd "$(python -c 'import site; print(site.getsitepackages()[0])')"
      - ln -sf deep_ep/deep_ep_cpp*.so .
known_good: [sglang]
container:
  base: quay.io/ascend/cann:9.0.0-a3-ubuntu22.04-py3.11
