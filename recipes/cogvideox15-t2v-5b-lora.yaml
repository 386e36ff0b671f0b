# LoRA for CogVideoX 1.5 text-to-video, 5B
output_dir: outputs/cogvideox15-t2v-5b-lora
model:
  path: THUDM/CogVideoX1.5-5B
lora:
  rank: 64
data:
  buckets:
    - {frames: 81, height: 768, width: 1360}
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
