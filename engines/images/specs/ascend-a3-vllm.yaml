# Ascend A3 (910C), for Megatron and vLLM.
format: 1
extends: [ascend-vllm.yaml]
steps:
  # The default index's wheel is built for A2, and refuses any other chip.
  - name: vllm-ascend 0.23.0 for A3
    wheels: [vllm-ascend]
    installs: [vllm-ascend==0.23.0]
container:
  base: quay.io/ascend/cann:9.1.0-a3-ubuntu22.04-py3.12
