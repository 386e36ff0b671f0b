# LoRA for MiniMax H3 text-to-video, with sound, on one 24 GB card with 64 GB of host memory
extends: h3-t2v-lora
output_dir: outputs/h3-t2v-24gb-lora
train:
  activation_checkpointing: attention
memory:
  quantize: fp8
  stream_blocks: true
  offload_activations: auto
