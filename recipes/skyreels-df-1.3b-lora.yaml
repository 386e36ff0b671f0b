# LoRA for SkyReels-V2 with diffusion forcing, 1.3B
output_dir: outputs/skyreels-df-1.3b-lora
model:
  path: Skywork/SkyReels-V2-DF-1.3B-540P-Diffusers
lora:
  rank: 32
data:
  resolution: 640
  frames: 57  # 15 latent frames: three blocks
objective:
  shift: 5.0
  frames_per_timestep: 5  # sample with causal_block_size=5
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
