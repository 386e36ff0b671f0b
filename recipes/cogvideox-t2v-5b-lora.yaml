# LoRA for CogVideoX text-to-video, 5B
extends: cogvideox-t2v-2b-lora
output_dir: outputs/cogvideox-t2v-5b-lora
model:
  path: THUDM/CogVideoX-5b
