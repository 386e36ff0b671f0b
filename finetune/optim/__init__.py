"""Optimizers, their learning rates, and the tensors that they change."""
