# An agent finds people's rooms with a search tool. SFT shows one call, on easy requests such as "Where is Dr Hill?".
# The other requests have full names, and often two people. RL finds from the reward what to search for in those.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: directory.jinja  # the model's own has no tools
data:
  train:
    path: builtin:directory/train
train:
  steps: 10
  micro_batch_tokens: 1024
  optimizer: {learning_rate: 4.0e-5, decay: linear}
rollout:
  agent:
    function: directory.py:answer
    version: "1"  # lets the starting model's evaluation be reused
    max_prompt_tokens: 256
  prompts: 8
  samples: 4
  max_new_tokens: 96
  max_staleness: 0
  cache_tokens: 8192
alarms:
  min_entropy: 0.001  # all but a few tokens of an episode are fixed by the form of a call
phases:
  - name: sft
    algorithm: {name: sft}
    data:
      train: {path: builtin:directory/demonstrations}
    train:
      steps: 16
      batch_size: 4
      optimizer: {learning_rate: 2.0e-4, warmup_steps: 2}
  - name: rl  # with the settings above
eval:
  sets:
    - path: builtin:directory/held-out
promote:
  name: directory
