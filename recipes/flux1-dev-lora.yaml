# LoRA for FLUX.1 [dev], on stills
output_dir: outputs/flux1-dev-lora
model:
  path: black-forest-labs/FLUX.1-dev
lora:
  rank: 16
data:
  resolution: 1024
  frames: 1
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
