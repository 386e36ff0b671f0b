# LoRA for CogVideoX text-to-video, 2B
output_dir: outputs/cogvideox-t2v-2b-lora
model:
  path: THUDM/CogVideoX-2b
lora:
  rank: 64
data:
  resolution: native  # 720x480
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
