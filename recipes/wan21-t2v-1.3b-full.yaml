# Full finetune of Wan 2.1 text-to-video, 1.3B
extends: wan21-t2v-1.3b-lora
output_dir: outputs/wan21-t2v-1.3b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
