# LoRA for SkyReels-V2, 1.3B, trained chunk by chunk on long clips
extends: skyreels-df-1.3b-lora
output_dir: outputs/skyreels-df-1.3b-chunks-lora
data:
  frames: 157  # 40 latent frames: eight chunks
objective:
  chunks: {frames: 5, context: 10, context_noise: 0.02}
