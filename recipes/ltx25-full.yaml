# Full finetune of LTX-2.5, 19B, with sound
extends: ltx25-lora
output_dir: outputs/ltx25-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
