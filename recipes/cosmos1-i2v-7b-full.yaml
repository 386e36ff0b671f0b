# Full finetune of Cosmos Predict1 video-to-world, 7B
extends: cosmos1-i2v-7b-lora
output_dir: outputs/cosmos1-i2v-7b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
