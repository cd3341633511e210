# Ascend A2 (910B), for FSDP and vLLM.
format: 1
extends: [ascend-a2-vllm.yaml, ascend-fsdp.yaml]
