# LoRA for Wan 2.1 text-to-video, 14B
extends: wan21-t2v-1.3b-lora
output_dir: outputs/wan21-t2v-14b-lora
model:
  path: Wan-AI/Wan2.1-T2V-14B-Diffusers
