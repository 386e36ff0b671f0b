# Stage 1: the same model becomes causal, by teacher forcing.

extends: teacher.yaml
output_dir: outputs/world/causal

lora:
  init_from: outputs/world/teacher/export  # with its action encoder

objective:
  causal: {frames: 1, context: 1}

optimizer:
  lr: 3.0e-3

train:
  steps: 300
