# Full finetune of HunyuanVideo 1.5 text-to-video, 8B, 480p
extends: hunyuan-video15-lora
output_dir: outputs/hunyuan-video15-full
lora: null
optimizer:
  lr: 1.0e-5
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
