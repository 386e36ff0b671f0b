# LoRA for LTX-2.5, 19B, from a first and a last frame
extends: ltx25-i2v-lora
output_dir: outputs/ltx25-flf2v-lora
objective:
  last_frame: 1.0
