# LoRA for Cosmos Predict2 video-to-world, 14B
extends: cosmos2-i2v-2b-lora
output_dir: outputs/cosmos2-i2v-14b-lora
model:
  path: nvidia/Cosmos-Predict2-14B-Video2World
