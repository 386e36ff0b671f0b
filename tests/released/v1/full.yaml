output_dir: full
model: {path: model, experts: low}
lora: null
train: {steps: 4, batches_per_step: 2}
seed: 3
data:
  sources: [clips]
  buckets: [{frames: 5, height: 32, width: 32, batch_size: 2}, {frames: 1, height: 32, width: 32}]
  cache_dir: cache
  workers: 0
  holdout: 0
optimizer: {lr: 1.0e-2}
checkpoint: {every: 2, keep: 1}
