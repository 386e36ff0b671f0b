# LoRA for Wan 2.1 text-to-video, 1.3B
output_dir: outputs/wan21-t2v-1.3b-lora
model:
  path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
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
