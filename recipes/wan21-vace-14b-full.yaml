# Full finetune of Wan 2.1 VACE, 14B, with a control video
extends: wan21-vace-14b-lora
output_dir: outputs/wan21-vace-14b-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
