# LoRA for LTX-2.5, 19B, with sound, on one 24 GB card with 48 GB of host memory
extends: ltx2-24gb-lora
output_dir: outputs/ltx25-24gb-lora
model:
  path: Lightricks/LTX-2.5-Diffusers
