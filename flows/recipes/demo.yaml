# Teaches a small model short word problems: first from worked solutions, then by RL. It takes minutes on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    path: builtin:word-problems/train
  system_prompt: Answer briefly.
  max_response_tokens: 512
train:
  steps: 14
  micro_batch_tokens: 1024
  optimizer:
    learning_rate: 2.0e-5
rollout:
  prompts: 4
  samples: 8
  max_new_tokens: 24
  cache_tokens: 8192
phases:
  - name: sft
    algorithm: {name: sft}
    train:
      steps: 20
      optimizer: {learning_rate: 2.0e-4, warmup_steps: 3}
  - name: rl  # with the settings above
eval:
  sets:
    - path: builtin:word-problems/held-out
  max_new_tokens: 256  # room for the starting model to finish, so that a gain does not come from mere brevity
