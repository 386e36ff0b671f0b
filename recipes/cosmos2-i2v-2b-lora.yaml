# LoRA for Cosmos Predict2 video-to-world, 2B
output_dir: outputs/cosmos2-i2v-2b-lora
model:
  path: nvidia/Cosmos-Predict2-2B-Video2World
lora:
  rank: 32
data:
  resolution: 1280x704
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
