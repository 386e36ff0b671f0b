# LoRA for LTX-Video 0.9.0 text-to-video, 2B
output_dir: outputs/ltx-t2v-2b-lora
model:
  path: Lightricks/LTX-Video
lora:
  rank: 64
data:
  resolution: 640
  frames: 97
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
