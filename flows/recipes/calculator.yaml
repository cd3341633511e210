# The demo's problems, with a calculator that the model can use between its turns.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    path: builtin:word-problems/train
  system_prompt: Reply with the calculation alone, such as 12 + 7. A calculator will give you the result.
train:
  steps: 14
  micro_batch_tokens: 1024
  optimizer:
    learning_rate: 5.0e-5
rollout:
  episode: calculator.py:solve
  prompts: 4
  samples: 8
  max_new_tokens: 72
  cache_tokens: 8192
eval:
  sets:
    - path: builtin:word-problems/held-out
promote:
  name: calculator
