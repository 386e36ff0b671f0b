# Full finetune of Cosmos Predict2 video-to-world, 14B
extends: cosmos2-i2v-14b-lora
output_dir: outputs/cosmos2-i2v-14b-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
