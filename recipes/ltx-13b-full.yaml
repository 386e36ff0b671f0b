# Full finetune of LTX-Video 0.9.7, 13B, from text and from an image
extends: ltx-13b-lora
output_dir: outputs/ltx-13b-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
