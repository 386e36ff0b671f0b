# LoRA for LTX-Video 0.9.7, 13B, from text and from an image
extends: ltx-t2v-2b-lora
output_dir: outputs/ltx-13b-lora
model:
  path: Lightricks/LTX-Video-0.9.7-dev
objective:
  first_frame: 0.5  # half of the clips train image-to-video
