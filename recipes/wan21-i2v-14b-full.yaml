# Full finetune of Wan 2.1 image-to-video, 14B, 480p
extends: wan21-i2v-14b-lora
output_dir: outputs/wan21-i2v-14b-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
