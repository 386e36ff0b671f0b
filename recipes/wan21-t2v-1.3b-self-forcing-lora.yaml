# LoRA that distils the causal Wan 2.1 text-to-video, 1.3B, to four steps by self-forcing
extends: wan21-t2v-1.3b-dmd-lora
output_dir: outputs/wan21-t2v-1.3b-self-forcing-lora
method:
  name: self_forcing
lora:
  init_from: outputs/wan21-t2v-1.3b-causal-lora/export
objective:
  causal: {frames: 3, forcing: teacher}
export:
  formats: []  # ComfyUI would run it as a model that sees all frames at once
