# Full finetune of Cosmos Predict2 video-to-world, 2B
extends: cosmos2-i2v-2b-lora
output_dir: outputs/cosmos2-i2v-2b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
