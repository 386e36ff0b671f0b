# Full finetune of CogVideoX 1.5 text-to-video, 5B
extends: cogvideox15-t2v-5b-lora
output_dir: outputs/cogvideox15-t2v-5b-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
