# LoRA for MiniMax H3 text-to-video, with sound
output_dir: outputs/h3-t2v-lora
model:
  path: MiniMaxAI/MiniMax-H3
lora:
  rank: 32
data:
  resolution: 512
  frames: 124  # the shortest that the stock pipeline makes
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
validation:
  drift: 4
export:
  formats: [comfyui]
