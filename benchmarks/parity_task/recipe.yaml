# Of five digits, say twice the one that is below 4. The benchmark writes the model and the rows.
model: {path: model, precision: float32}
data:
  train: {path: train.jsonl}
reward: {name: "functions:reward"}
algorithm: {loss: "functions:loss", entropy_bonus: 0.05}
train:
  steps: 40
  save_every: 40
  optimizer: {learning_rate: 0.002, decay: linear}
# With a smaller batch, runs vary by more than the margin, and a few seeds decide nothing.
rollout: {prompts: 32, samples: 8, max_new_tokens: 2, max_staleness: 0, cache_tokens: 2048}
eval:
  sets: [{path: test.jsonl}]
