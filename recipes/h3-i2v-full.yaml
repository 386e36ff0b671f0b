# Full finetune of MiniMax H3 image-to-video, with sound
extends: h3-i2v-lora
output_dir: outputs/h3-i2v-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
