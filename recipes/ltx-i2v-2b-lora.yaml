# LoRA for LTX-Video 0.9.0 image-to-video, 2B
extends: ltx-t2v-2b-lora
output_dir: outputs/ltx-i2v-2b-lora
model:
  task: i2v
