# Full finetune of LTX-2.3, 19B, with sound
extends: ltx23-lora
output_dir: outputs/ltx23-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
