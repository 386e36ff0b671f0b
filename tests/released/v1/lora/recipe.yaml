version: 1
output_dir: lora
seed: 3
model:
  path: /tmp/reeltune-release/model
  family: auto
  task: t2v
  files: {}
  experts: both
  high_noise_share: 0.5
  trainable: null
lora:
  rank: 2
  alpha: 6.0
  targets:
  - blocks.*.attn?.to_[qkv]
  - blocks.*.attn?.to_out.0
  - blocks.*.ffn.net.0.proj
  - blocks.*.ffn.net.2
  dropout: 0.0
  init_from: null
data:
  buckets:
  - frames: 5
    height: 32
    width: 32
    batch_size: 2
  - frames: 1
    height: 32
    width: 32
    batch_size: 1
  resolution: null
  frames: null
  batch_size: null
  windows: null
  encoding: null
  sources:
  - buckets: null
    resolution: null
    frames: null
    batch_size: null
    windows: null
    encoding: null
    path: clips
    repeats: 1
    caption_prefix: ''
    columns:
      media: null
      caption: null
      start: null
      end: null
      mask: null
    split: null
    subset: null
  fps: 16.0
  caption_dropout: 0.05
  default_caption: null
  background: white
  extras: {}
  holdout: 2
  max_skipped: 0.2
  cache_dir: cache
  workers: 0
objective:
  timesteps: logit_normal
  logit_mean: 0.0
  logit_std: 1.0
  shift: 12.0
  weighting: uniform
  frames_per_timestep: null
  first_frame: 0.0
  chunks: null
  loss: null
  noise_levels: null
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  schedule: constant
  warmup_steps: 0
  min_lr: 0.0
  cycles: 2
  power: 2.0
  milestones: []
  gamma: 0.1
train:
  steps: 4
  batches_per_step: 1
  gradient_accumulation_steps: null
  precision: fp32
  max_grad_norm: 1.0
  on_nonfinite: drop
  max_skips: 10
  activation_checkpointing: auto
  compile: auto
  tuning: true
  attention_backend: null
  deterministic: false
  ema: 0.5
parallel:
  context: 1
  tensor: 1
  pipeline: 1
  pipeline_schedule: 1f1b
  wrap: null
  cpu_offload: null
  reshard_after_forward: null
  frame_sync: pad
  timeout_seconds: 600.0
memory:
  quantize: null
  stream_blocks: false
  offload_activations: false
  tile_vae: null
  device_gb: null
checkpoint:
  every: 2
  every_minutes: null
  keep: 1
validation:
  steps: null
  frames: null
  height: null
  width: null
  guidance: null
  negative_prompt: null
  seed: null
  image: null
  every: 2
  prompts: []
logging:
  trackers: []
  every: 1
  profile: []
