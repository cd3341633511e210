# Teaches a small model to answer short word problems. It takes minutes on two CPU cores.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    path: builtin:word-problems/train
  system_prompt: Answer briefly.
train:
  steps: 14
  micro_batch_tokens: 1024
  optimizer:
    # At 2e-5, these few steps move most weights by less than bfloat16 can show.
    learning_rate: 5.0e-5
rollout:
  prompts: 4
  samples: 8
  max_new_tokens: 24
  cache_tokens: 8192
eval:
  sets:
    - path: builtin:word-problems/held-out
