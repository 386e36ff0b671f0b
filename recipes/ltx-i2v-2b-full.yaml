# Full finetune of LTX-Video 0.9.0 image-to-video, 2B
extends: ltx-i2v-2b-lora
output_dir: outputs/ltx-i2v-2b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
