# LoRA for LTX-2.5, 19B, with sound
extends: ltx2-lora
output_dir: outputs/ltx25-lora
model:
  path: Lightricks/LTX-2.5-Diffusers  # its transformer_full/ trains, and not the distilled transformer/
