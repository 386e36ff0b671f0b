# Stage 3: it goes on learning from its own rollouts, mistakes included.

extends: dmd.yaml
output_dir: outputs/world/self_forcing

method:
  name: self_forcing
  teacher: outputs/world/teacher/export
  guidance: 1
  student_every: 3

lora:
  init_from: outputs/world/dmd/export
