# NVIDIA GPUs with SGLang.
format: 1
extends: cuda-trainers.yaml
lock: cuda.txt
known_good: [sglang]
