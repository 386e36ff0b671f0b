# In-context LoRA (IC-LoRA) for LTX-2.5, 19B, with a control video
extends: ltx25-lora
output_dir: outputs/ltx25-control-lora
model:
  reference_downscale: 2  # the control has a quarter of the clip's tokens
data:
  resolution: 768
  inputs:
    control: aligned  # a.control.mp4 beside a.mp4: depth, pose or edges
optimizer:
  lr: 2.0e-4
