# LoRA for LTX-2.5, 19B, from keyframes anywhere in the clip
extends: ltx25-lora
output_dir: outputs/ltx25-keyframes-lora
objective:
  first_frame: 0.5
  last_frame: 0.5
  keyframes: 0.5
