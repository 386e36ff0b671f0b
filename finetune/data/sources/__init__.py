"""The formats that datasets come in, each read into records."""
