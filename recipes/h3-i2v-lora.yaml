# LoRA for MiniMax H3 image-to-video, with sound
extends: h3-t2v-lora
output_dir: outputs/h3-i2v-lora
model:
  task: i2v
