# Qwen3.5-35B-A3B on Geometry3K, on the devices of the dense recipe, with the settings of verl's for this model.
extends: qwen3.5-27b-grpo.yaml
model:
  path: Qwen/Qwen3.5-35B-A3B
train:
  steps: 1310  # ten epochs
  updates_per_step: 1
rollout:
  # verl's recipe samples one response per prompt, which leaves GRPO no group. This one keeps the dense recipe's 5.
  prompts: 16
  concurrency: 40
