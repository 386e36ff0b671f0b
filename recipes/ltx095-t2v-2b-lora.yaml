# LoRA for LTX-Video 0.9.5 text-to-video, 2B
extends: ltx-t2v-2b-lora
output_dir: outputs/ltx095-t2v-2b-lora
model:
  path: Lightricks/LTX-Video-0.9.5
