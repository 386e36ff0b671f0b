# Full finetune of Wan 2.1 VACE, 1.3B, with a control video
extends: wan21-vace-1.3b-lora
output_dir: outputs/wan21-vace-1.3b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
