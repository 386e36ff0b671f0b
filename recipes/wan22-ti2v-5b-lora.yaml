# LoRA for Wan 2.2 TI2V-5B, from text and from an image
output_dir: outputs/wan22-ti2v-5b-lora
model:
  path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
lora:
  rank: 32
data:
  resolution: 768
  frames: 49
objective:
  first_frame: 0.5  # half of the clips train image-to-video
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
export:
  formats: [comfyui]
