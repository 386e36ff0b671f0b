# LoRA for Wan 2.1 VACE, 1.3B, with a reference image
extends: wan21-t2v-1.3b-lora
output_dir: outputs/wan21-vace-1.3b-reference-lora
model:
  path: Wan-AI/Wan2.1-VACE-1.3B-diffusers
data:
  inputs:
    reference: free  # a.reference.png beside a.mp4
