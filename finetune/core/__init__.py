"""The types that the other layers exchange."""
