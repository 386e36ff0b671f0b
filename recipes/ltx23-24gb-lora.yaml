# LoRA for LTX-2.3, 19B, with sound, on one 24 GB card with 48 GB of host memory
extends: ltx2-24gb-lora
output_dir: outputs/ltx23-24gb-lora
model:
  path: diffusers/LTX-2.3-Diffusers
