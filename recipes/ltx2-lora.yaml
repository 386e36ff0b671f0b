# LoRA for LTX-2.0, 19B, with sound
output_dir: outputs/ltx2-lora
model:
  path: Lightricks/LTX-2
lora:
  rank: 32
data:
  resolution: 640
  frames: 121
objective:
  first_frame: 0.2  # so that the LoRA also works from an image
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
