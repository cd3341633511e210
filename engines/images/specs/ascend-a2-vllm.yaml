# Ascend A2 (910B), for Megatron and vLLM.
format: 1
extends: [ascend-vllm.yaml]
pinned: [vllm-ascend==0.23.0]
container:
  base: quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.12
