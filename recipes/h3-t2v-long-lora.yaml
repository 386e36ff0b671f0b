# LoRA for MiniMax H3 on clips of up to 14 seconds at 768p, on 8 cards of 80 GB with FSDP2
extends: h3-t2v-lora
output_dir: outputs/h3-t2v-long-lora
data:
  resolution: 1344x768
  frames: [124, 192, 260, 345]
parallel:
  context: 8
validation:
  frames: 124  # one card decodes a sample
