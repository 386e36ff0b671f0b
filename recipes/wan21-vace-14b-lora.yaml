# LoRA for Wan 2.1 VACE, 14B, with a control video
extends: wan21-t2v-14b-lora
output_dir: outputs/wan21-vace-14b-lora
model:
  path: Wan-AI/Wan2.1-VACE-14B-diffusers
data:
  inputs:
    control: aligned  # a.control.mp4 beside a.mp4: depth, pose or edges
