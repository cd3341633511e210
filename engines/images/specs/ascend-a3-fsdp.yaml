# Ascend A3 (910C), for FSDP and SGLang.
format: 1
extends: [ascend-a3.yaml, ascend-fsdp.yaml]
