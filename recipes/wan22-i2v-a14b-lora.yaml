# LoRA for Wan 2.2 image-to-video, A14B, both experts
extends: wan22-t2v-a14b-lora
output_dir: outputs/wan22-i2v-a14b-lora
model:
  path: Wan-AI/Wan2.2-I2V-A14B-Diffusers
