# LoRA for Cosmos Predict1 text-to-world, 7B
output_dir: outputs/cosmos1-t2v-7b-lora
model:
  path: nvidia/Cosmos-1.0-Diffusion-7B-Text2World
lora:
  rank: 32
data:
  resolution: native  # 1280x704, 960x704 or 960x960, wide or upright
  frames: 121  # the only length that the makers support
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
