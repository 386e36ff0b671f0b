# LoRA for Wan 2.1 text-to-video, 14B, on one 24 GB card
extends: wan21-t2v-14b-lora
output_dir: outputs/wan21-t2v-14b-24gb-lora
data:
  resolution: 512
  frames: 81
train:
  activation_checkpointing: full
memory:
  quantize: fp8
  stream_blocks: true
  tile_vae: true
