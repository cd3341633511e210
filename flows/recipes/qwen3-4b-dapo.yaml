# Qwen3-4B on DAPO-Math-17k with 8 devices, which generate and train at once.
# docs/reference/shipped-recipes.md says how to run it, and where it differs from its source.
# The settings are those of Relax's asynchronous recipe for Ascend.
extends: [parts/on-devices.yaml, site]
model:
  path: Qwen/Qwen3-4B
data:
  train:
    path: ~/data/dapo-math-17k.parquet
  max_prompt_tokens: 2048
algorithm:
  # Of DAPO's parts, that recipe uses only the higher clip.
  name: dapo
  loss_average: sequence
  overlong_tokens: 0
  dynamic_sampling: {enabled: false}
  correction: {mode: truncate}
train:
  steps: 200
  updates_per_step: 2
  save_every: 100
  micro_batch_tokens: 20480
  recompute: full
  optimizer: {learning_rate: 1.0e-6, beta2: 0.98, weight_decay: 0.1}
  parallel: {tensor: 2}
rollout:
  prompts: 32
  samples: 8
  max_new_tokens: 20480
  temperature: 0.8
  max_staleness: 1
  replicas: 2
  tensor: 2
  concurrency: 128
placement:
  # Relax uses one of these two for a reference model, whose KL has weight 0.
  old_policy: {devices: 2}
alarms:
  stall_seconds: 3600
eval:
  sets:
    - path: ~/data/aime-2024.parquet
      samples: 8
      temperature: 0.8
      top_p: 0.7
  every: 100
  max_new_tokens: 16384
accelerators:
  npu:
    rollout:
      raw:
        disable-radix-cache: true
        chunked-prefill-size: 32768
        max-prefill-tokens: 4000
        cuda-graph-bs: [4, 8, 16, 32, 64, 96, 128]
