# Qwen3-30B-A3B with GRPO on DAPO-Math-17k: 8 devices train, and 8 generate.
# docs/reference/shipped-recipes.md says how to run it, and where it differs from its source.
# The settings are those of slime's recipe, on twice its devices.
extends: [parts/on-devices.yaml, site]
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train:
    path: ~/data/dapo-math-17k.parquet
  max_prompt_tokens: 2048
algorithm:
  name: grpo
  clip_high: 0.28
  # The two engines can route a token to different experts, which widens the gap between them.
  correction: {mode: truncate}
train:
  steps: 200
  micro_batch_tokens: 20480
  recompute: full
  offload_optimizer: true
  optimizer: {learning_rate: 1.0e-6, beta2: 0.98, weight_decay: 0.1}
  parallel: {tensor: 4, expert: 8}
rollout:
  prompts: 32
  samples: 8
  max_new_tokens: 8192
  max_staleness: 1
  replicas: 2
  tensor: 4
  concurrency: 128
alarms:
  stall_seconds: 3600
eval:
  sets:
    - path: ~/data/aime-2024.parquet
      samples: 16
  every: 100
  max_new_tokens: 16384
accelerators:
  cuda:
    pool: {nodes: 2}  # a 910C host has 16 chips, and a GPU host 8
