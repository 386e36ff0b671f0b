# LoRA that distils Wan 2.1 text-to-video, 1.3B, to four steps by DMD, from prompts or clips
extends: wan21-t2v-1.3b-lora
output_dir: outputs/wan21-t2v-1.3b-dmd-lora
method:
  name: dmd
lora:
  rank: 128
data:
  resolution: 832x480
  frames: 81
objective:
  student_steps: 4
  shift: 5
optimizer:
  lr: 2.0e-5
  betas: [0.0, 0.999]  # each role chases the other, and momentum would overshoot
train:
  steps: 5000  # 1,000 of the student, and 4,000 of the critic
