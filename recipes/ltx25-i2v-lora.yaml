# LoRA for LTX-2.5, 19B, from a first frame
extends: ltx25-lora
output_dir: outputs/ltx25-i2v-lora
model:
  task: i2v
objective:
  first_frame: 1.0
