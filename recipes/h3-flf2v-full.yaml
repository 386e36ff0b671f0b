# Full finetune of MiniMax H3 first-and-last-frame, with sound
extends: h3-flf2v-lora
output_dir: outputs/h3-flf2v-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
