"""Generating videos, from the live models or from a saved step."""
