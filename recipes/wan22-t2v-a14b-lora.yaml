# LoRA for Wan 2.2 text-to-video, A14B, both experts
extends: wan21-t2v-14b-lora
output_dir: outputs/wan22-t2v-a14b-lora
model:
  path: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  experts: both  # or high, or low
objective:
  timesteps: uniform  # logit-normal would starve both ends, where detail and layout are learned
  shift: 5.0
