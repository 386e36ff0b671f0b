"""Reading stored weights: model folders, the Hub, single files, the makers' names, and LoRA files."""
