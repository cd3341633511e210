# NVIDIA GPUs with vLLM.
format: 1
extends: cuda-trainers.yaml
lock: cuda-vllm.txt
known_good: [vllm]
