extends: wan22-t2v-a14b-lora
output_dir: lora
model: {path: model}
lora: {rank: 2, alpha: 6}
train: {steps: 4, ema: 0.5}
validation: {every: 2}
seed: 3
data:
  sources: [clips]
  buckets: [{frames: 5, height: 32, width: 32, batch_size: 2}, {frames: 1, height: 32, width: 32}]
  cache_dir: cache
  workers: 0
  holdout: 2
optimizer: {lr: 1.0e-2}
checkpoint: {every: 2, keep: 1}
