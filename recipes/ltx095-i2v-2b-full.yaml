# Full finetune of LTX-Video 0.9.5 image-to-video, 2B
extends: ltx095-i2v-2b-lora
output_dir: outputs/ltx095-i2v-2b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
