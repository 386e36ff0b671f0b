# Full finetune of FLUX.1 [dev], on stills
extends: flux1-dev-lora
output_dir: outputs/flux1-dev-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
