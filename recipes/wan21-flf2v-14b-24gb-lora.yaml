# LoRA for Wan 2.1 first-and-last-frame (FLF2V), 14B, on one 24 GB card
extends: wan21-t2v-14b-24gb-lora
output_dir: outputs/wan21-flf2v-14b-24gb-lora
model:
  path: Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers
objective:
  shift: 5.0  # the sampler's 16 would leave few steps for detail
optimizer:
  name: adamw8bit  # leaves room for the image layers, so that 32 GB of host memory are enough
