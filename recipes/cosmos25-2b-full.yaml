# Full finetune of Cosmos Predict2.5, 2B, from text or an image
extends: cosmos25-2b-lora
output_dir: outputs/cosmos25-2b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
