# LoRA for MiniMax H3 from reference pictures, with sound
extends: h3-t2v-lora
output_dir: outputs/h3-ref-lora
model:
  task: ref2v
data:
  inputs:
    reference: free  # a.reference.png beside a.mp4; reference_2 to reference_9 may follow
