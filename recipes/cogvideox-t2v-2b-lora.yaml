# LoRA for CogVideoX text-to-video, 2B
output_dir: outputs/cogvideox-t2v-2b-lora
model:
  path: THUDM/CogVideoX-2b
lora:
  rank: 64
data:
  buckets:
    - {frames: 49, height: 480, width: 720}
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
