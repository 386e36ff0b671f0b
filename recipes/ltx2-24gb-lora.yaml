# LoRA for LTX-2.0, 19B, with sound, on one 24 GB card with 48 GB of host memory
extends: ltx2-lora
output_dir: outputs/ltx2-24gb-lora
train:
  activation_checkpointing: attention
memory:
  quantize: fp8
  stream_blocks: true
  offload_activations: auto
