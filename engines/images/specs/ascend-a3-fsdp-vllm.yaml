# Ascend A3 (910C), for FSDP and vLLM.
format: 1
extends: [ascend-a3-vllm.yaml, ascend-fsdp.yaml]
