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
  # Unlike the default, this leaves out the layers that read the text, which are the miniature's slowest.
  targets: [attn1.to_q, attn1.to_k, attn1.to_v, attn2.to_q, to_out.0, ffn.net.0.proj, ffn.net.2, proj_out]

data:
  sources: [$clips]
  buckets:
    - {frames: 9, height: 64, width: 64, batch_size: 4}
  fps: 8
  holdout: 4  # clips kept out of training, for a loss that can be compared between steps

optimizer:
  lr: 6.0e-3  # suits the miniature only; released models take about 1.0e-4
  schedule: linear
  warmup_steps: 20

train:
  steps: 800
  precision: fp32

checkpoint:
  every: 200

validation:
  every: 200
  steps: 8
  guidance: 2.0
  negative_prompt: ""  # the miniature knows none of the words in the one that Wan's makers use
  prompts:
    - a red ring moving left
    - a blue ring moving up
    - a green square moving right
