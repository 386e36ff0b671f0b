"""A training step against the stock diffusers and peft loop: `python -m benchmarks.step --help`."""
