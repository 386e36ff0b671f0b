"""What is computed in training: the noised batches, the forward passes and the loss."""
