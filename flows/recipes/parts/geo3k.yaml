# Geometry3K: 2,101 problems with a figure each, as verl prepares them.
# docs/reference/data-formats.md has the settings for the published files.
data:
  train:
    path: ~/data/geo3k/train.parquet
  max_prompt_tokens: 1024
reward:
  parts:
    - {name: math, weight: 0.9, last_number: never}
    - {name: format, weight: 0.1, pattern: '\A<think>.*</think>.*\\boxed\{.*\}'}
eval:
  sets:
    - path: ~/data/geo3k/test.parquet
      name: geo3k
