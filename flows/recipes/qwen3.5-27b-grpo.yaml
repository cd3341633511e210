# Qwen3.5-27B on Geometry3K: FSDP and vLLM take turns on 16 devices.
# docs/reference/shipped-recipes.md says how to run it, and where it differs from its source.
# The settings are those of verl's recipe for MindSpeed-MM.
extends: [parts/on-devices.yaml, parts/geo3k.yaml, site]
model:
  path: Qwen/Qwen3.5-27B
algorithm:
  name: grpo
  loss_average: token
  dual_clip: 3
  kl: {coefficient: 0.01, estimator: k3}
train:
  backend: fsdp
  steps: 320  # ten epochs
  updates_per_step: 4
  micro_batch_tokens: 3072
  recompute: full
  optimizer: {learning_rate: 1.0e-6, weight_decay: 0.01}
  parallel: {data: 16}
rollout:
  backend: vllm
  prompts: 64
  samples: 5
  max_new_tokens: 2048
  max_staleness: 0
  replicas: 2
  tensor: 8
  concurrency: 160
  raw: {enable-prefix-caching: false}
placement:
  colocate: true
alarms:
  stall_seconds: 3600
accelerators:
  npu:
    rollout:
      raw: {compilation-config: '{"cudagraph_mode": "FULL_DECODE_ONLY"}'}
  cuda:
    pool: {nodes: 2}  # a 910C host has 16 chips, and a GPU host 8
