# LoRA for Cosmos Predict2.5, 2B, from text or an image
# Its diffusers weights are on a branch, so download them first:
#   hf download nvidia/Cosmos-Predict2.5-2B --revision diffusers/base/post-trained --local-dir models/Cosmos-Predict2.5-2B
output_dir: outputs/cosmos25-2b-lora
model:
  path: models/Cosmos-Predict2.5-2B
lora:
  rank: 32
data:
  resolution: 1280x704
  frames: 49
objective:
  first_frame: 0.5
optimizer:
  lr: 1.0e-4
train:
  attention_backend: auto
  steps: 2000
parallel:
  context: auto
