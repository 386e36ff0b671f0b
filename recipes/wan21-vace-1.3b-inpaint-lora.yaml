# LoRA for Wan 2.1 VACE, 1.3B, for inpainting and outpainting
extends: wan21-t2v-1.3b-lora
output_dir: outputs/wan21-vace-1.3b-inpaint-lora
model:
  path: Wan-AI/Wan2.1-VACE-1.3B-diffusers
data:
  inputs:
    edit_mask: aligned  # a.edit_mask.mp4 or .png beside a.mp4: white is generated, and black is kept
