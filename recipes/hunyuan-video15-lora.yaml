# LoRA for HunyuanVideo 1.5 text-to-video, 8B, 480p
output_dir: outputs/hunyuan-video15-lora
model:
  path: hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v
lora:
  rank: 32
data:
  resolution: 640
  frames: 49
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
