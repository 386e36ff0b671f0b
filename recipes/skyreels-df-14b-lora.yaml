# LoRA for SkyReels-V2 with diffusion forcing, 14B
extends: skyreels-df-1.3b-lora
output_dir: outputs/skyreels-df-14b-lora
model:
  path: Skywork/SkyReels-V2-DF-14B-540P-Diffusers
