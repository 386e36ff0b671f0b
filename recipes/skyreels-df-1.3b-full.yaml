# Full finetune of SkyReels-V2 with diffusion forcing, 1.3B
extends: skyreels-df-1.3b-lora
output_dir: outputs/skyreels-df-1.3b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
