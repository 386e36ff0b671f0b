"""The recipe schema and its loading. Imports no torch."""
