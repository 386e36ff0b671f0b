# Full finetune of SkyReels-V2 with diffusion forcing, 14B
extends: skyreels-df-14b-lora
output_dir: outputs/skyreels-df-14b-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
