# LoRA for CogVideoX 1.5 text-to-video, 5B
output_dir: outputs/cogvideox15-t2v-5b-lora
model:
  path: THUDM/CogVideoX1.5-5B
lora:
  rank: 64
data:
  resolution: native  # 1360x768; image-to-video has more shapes
  frames: 81
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
