# LoRA for MiniMax H3 first-and-last-frame, with sound
extends: h3-i2v-lora
output_dir: outputs/h3-flf2v-lora
objective:
  last_frame: 1.0  # below 1, the other clips train plain image-to-video
