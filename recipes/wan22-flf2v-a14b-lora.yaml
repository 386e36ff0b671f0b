# LoRA for Wan 2.2 image-to-video with a last frame, A14B, both experts
extends: wan22-i2v-a14b-lora
output_dir: outputs/wan22-flf2v-a14b-lora
objective:
  last_frame: 1.0  # 0.5 trains plain image-to-video too
