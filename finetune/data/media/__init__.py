"""Clips and stills as a player shows them. Runs in worker processes, so it imports no torch."""
