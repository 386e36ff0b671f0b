"""Everything that depends on how many processes there are, and how they share the work."""
