# Full finetune of MiniMax H3 from reference pictures, with sound
extends: h3-ref-lora
output_dir: outputs/h3-ref-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
