# LoRA for Wan 2.2 image-to-video with a last frame, A14B, on one 24 GB card with 48 GB of host memory
extends: wan22-i2v-a14b-24gb-lora
output_dir: outputs/wan22-flf2v-a14b-24gb-lora
objective:
  last_frame: 1.0  # 0.5 trains plain image-to-video too
