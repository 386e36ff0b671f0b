# LoRA for HunyuanVideo text-to-video, 13B
output_dir: outputs/hunyuan-video-lora
model:
  path: hunyuanvideo-community/HunyuanVideo
lora:
  rank: 32
data:
  resolution: 640
  frames: 49
optimizer:
  lr: 5.0e-5
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
