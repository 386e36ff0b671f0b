# LoRA for Wan 2.1 image-to-video, 14B, 480p, on one 24 GB card
extends: wan21-t2v-14b-24gb-lora
output_dir: outputs/wan21-i2v-14b-24gb-lora
model:
  path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
optimizer:
  name: adamw8bit  # leaves room for the image layers, so that 32 GB of host memory are enough
