# LoRA for CogVideoX image-to-video, 5B
extends: cogvideox-t2v-5b-lora
output_dir: outputs/cogvideox-i2v-5b-lora
model:
  path: THUDM/CogVideoX-5b-I2V
