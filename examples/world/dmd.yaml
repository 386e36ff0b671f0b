# Stage 2: the causal model learns to make a block in one step, after the real blocks before it.

extends: causal.yaml
output_dir: outputs/world/dmd

method:
  name: dmd
  teacher: outputs/world/teacher/export
  from_clips: true
  guidance: 1
  student_every: 3

lora:
  init_from: outputs/world/causal/export

data:
  buckets:
    - {frames: 9, height: 64, width: 64, batch_size: 4}

objective:
  student_steps: 1

optimizer:
  lr: 5.0e-4
  betas: [0.0, 0.99]

train:
  steps: 300

validation:
  steps: 1
