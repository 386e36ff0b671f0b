# LoRA for CogVideoX 1.5 image-to-video, 5B
extends: cogvideox15-t2v-5b-lora
output_dir: outputs/cogvideox15-i2v-5b-lora
model:
  path: THUDM/CogVideoX1.5-5B-I2V
