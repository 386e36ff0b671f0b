# Full finetune of Wan 2.1 first-and-last-frame (FLF2V), 14B, 720p
extends: wan21-flf2v-14b-lora
output_dir: outputs/wan21-flf2v-14b-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
