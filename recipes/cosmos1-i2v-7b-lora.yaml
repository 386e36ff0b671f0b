# LoRA for Cosmos Predict1 video-to-world, 7B
extends: cosmos1-t2v-7b-lora
output_dir: outputs/cosmos1-i2v-7b-lora
model:
  path: nvidia/Cosmos-1.0-Diffusion-7B-Video2World
