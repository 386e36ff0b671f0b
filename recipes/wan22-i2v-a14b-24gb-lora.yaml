# LoRA for Wan 2.2 image-to-video, A14B, both experts, on one 24 GB card with 48 GB of host memory
extends: wan22-t2v-a14b-24gb-lora
output_dir: outputs/wan22-i2v-a14b-24gb-lora
model:
  path: Wan-AI/Wan2.2-I2V-A14B-Diffusers
