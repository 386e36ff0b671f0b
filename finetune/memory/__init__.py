"""Training in less memory, and knowing beforehand how much it takes."""
