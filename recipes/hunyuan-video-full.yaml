# Full finetune of HunyuanVideo text-to-video, 13B
extends: hunyuan-video-lora
output_dir: outputs/hunyuan-video-full
lora: null
optimizer:
  lr: 5.0e-6
  warmup_steps: 100
train:
  steps: 5000
export:
  formats: []
