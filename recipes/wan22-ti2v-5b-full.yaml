# Full finetune of Wan 2.2 TI2V-5B, from text and from an image
extends: wan22-ti2v-5b-lora
output_dir: outputs/wan22-ti2v-5b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
