# Stage 0: the miniature model learns to follow actions, while it still sees a whole clip at once.

output_dir: outputs/world/teacher

model:
  path: finetune/demo/miniature
  family: examples.world_family:WorldWan

lora:
  rank: 16
  targets: [attn1.to_q, attn1.to_k, attn1.to_v, attn2.to_q, to_out.0, ffn.net.0.proj, ffn.net.2, proj_out]

data:
  sources: [outputs/world/clips]
  cache_dir: outputs/world/cache  # for all stages
  extras: {actions: per_frame}
  buckets:
    - {frames: 9, height: 64, width: 64, batch_size: 8}
  fps: 8
  caption_dropout: 0

objective:
  first_frame: 1.0
  shift: 5

optimizer:
  lr: 6.0e-3  # suits the miniature only
  schedule: linear
  warmup_steps: 20

train:
  steps: 400
  precision: fp32
  activation_checkpointing: none

validation:
  steps: 6
  guidance: 1
  negative_prompt: ""
