"""Building a denoiser and wrapping it for training. `prepare.py` has the whole order. Nothing renames a parameter."""
