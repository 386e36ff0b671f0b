# LoRA for Wan 2.1 VACE, 14B, with a control video, on one 24 GB card
extends: wan21-t2v-14b-24gb-lora
output_dir: outputs/wan21-vace-14b-24gb-lora
model:
  path: Wan-AI/Wan2.1-VACE-14B-diffusers
data:
  inputs:
    control: aligned  # a.control.mp4 beside a.mp4: depth, pose or edges
