# LoRA for Wan 2.1 text-to-video, 14B, on one 24 GB card with 32 GB of host memory
extends: wan21-t2v-14b-lora
output_dir: outputs/wan21-t2v-14b-24gb-lora
data:
  resolution: 512
  frames: 81
train:
  activation_checkpointing: attention
memory:
  quantize: fp8
  stream_blocks: true
  offload_activations: auto
  tile_vae: true
