# LoRA for Wan 2.2 text-to-video, A14B, both experts, on one 24 GB card with 48 GB of host memory
extends: wan21-t2v-14b-24gb-lora
output_dir: outputs/wan22-t2v-a14b-24gb-lora
model:
  path: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  experts: both  # or high, or low
objective:
  timesteps: uniform  # logit-normal would starve both ends, where detail and layout are learned
  shift: 5.0
optimizer:
  name: adamw8bit  # both experts' adapters and moments stay on the device
