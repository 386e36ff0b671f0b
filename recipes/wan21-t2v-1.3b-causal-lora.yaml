# LoRA that makes Wan 2.1 text-to-video, 1.3B, block-causal, by teacher forcing
extends: wan21-t2v-1.3b-lora
output_dir: outputs/wan21-t2v-1.3b-causal-lora
lora:
  rank: 128
data:
  resolution: 832x480
  frames: 81  # 21 latent frames: seven blocks
objective:
  causal: {frames: 3, forcing: teacher}
  shift: 5
train:
  steps: 5000
export:
  formats: []  # ComfyUI would run it as a model that sees all frames at once
