# LoRA for LTX-Video 0.9.5 image-to-video, 2B
extends: ltx-i2v-2b-lora
output_dir: outputs/ltx095-i2v-2b-lora
model:
  path: Lightricks/LTX-Video-0.9.5
