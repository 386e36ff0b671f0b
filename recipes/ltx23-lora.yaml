# LoRA for LTX-2.3, 19B, with sound
extends: ltx2-lora
output_dir: outputs/ltx23-lora
model:
  path: diffusers/LTX-2.3-Diffusers
