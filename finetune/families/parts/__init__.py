"""Pieces that several families are composed of."""
