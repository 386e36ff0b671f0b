# Full finetune of CogVideoX text-to-video, 2B
extends: cogvideox-t2v-2b-lora
output_dir: outputs/cogvideox-t2v-2b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
