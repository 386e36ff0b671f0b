# The demo's recipe. To try it on clips of your own, each with its caption in a .txt file of the same name:
#
#   finetune train --recipe starter.yaml data.sources=my_clips
#
# The miniature model knows only flat shapes, so that checks your data and your setup, and no more.
# For real footage, start from a released model's recipe: `finetune recipes` lists them.

output_dir: outputs/my-lora

model:
  path: $model

lora:
  rank: 16

data:
  sources: [$clips]
  buckets:
    - {frames: 9, height: 64, width: 64, batch_size: 4}
  fps: 8

optimizer:
  lr: 3.0e-3  # suits the miniature only; released models take about 1.0e-4
  schedule: linear
  warmup_steps: 20

train:
  steps: 600
  precision: fp32

checkpoint:
  every: 150
