# Qwen3-4B on DAPO-Math-17k with 4 devices: two train while two generate with vLLM.
# docs/reference/shipped-recipes.md says how to run it, and where it differs from its source.
# The settings are those of vime's asynchronous recipe for Ascend.
extends: [parts/on-devices.yaml, site]
model:
  path: Qwen/Qwen3-4B
data:
  train:
    path: ~/data/dapo-math-17k.parquet
  max_prompt_tokens: 2048
algorithm:
  name: grpo
  clip_high: 0.28
train:
  steps: 200
  micro_batch_tokens: 8192
  recompute: full
  optimizer: {learning_rate: 1.0e-6, beta2: 0.98, weight_decay: 0.1}
  parallel: {tensor: 2}
rollout:
  backend: vllm
  prompts: 32
  samples: 8
  max_new_tokens: 2048
  # vime's recipe has no bound on staleness, and no off-policy correction.
  max_staleness: 1
  tensor: 2
  concurrency: 256
eval:
  sets:
    - path: ~/data/aime-2024.parquet
accelerators:
  npu:
    pool:
      environment: {VLLM_USE_AOT_COMPILE: "0"}
