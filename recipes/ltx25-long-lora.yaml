# LoRA for LTX-2.5 on clips of up to 20 seconds at 1080p, on 8 cards of 80 GB with FSDP2
extends: ltx25-lora
output_dir: outputs/ltx25-long-lora
data:
  resolution: 1920x1088
  frames: [121, 241, 361, 481]
parallel:
  context: 8
validation:
  frames: 121  # one card decodes a sample
memory:
  tile_vae: true
