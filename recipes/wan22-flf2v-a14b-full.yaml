# Full finetune of Wan 2.2 image-to-video with a last frame, A14B, both experts
extends: wan22-flf2v-a14b-lora
output_dir: outputs/wan22-flf2v-a14b-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
