# Of five digits, say twice the one that comes three times. The benchmark writes the model and the rows.
model: {path: model, precision: float32}
data:
  train: {path: train.jsonl}
reward: {name: "functions:reward"}
algorithm: {loss: "functions:loss", entropy_bonus: 0.05}
train:
  steps: 80
  save_every: 80
  optimizer: {learning_rate: 0.003}
rollout: {prompts: 16, samples: 8, max_new_tokens: 2, concurrency: 128, cache_tokens: 2048}
eval:
  sets: [{path: test.jsonl}]
