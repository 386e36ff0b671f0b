"""MiniMax H3, which makes picture and sound in one sequence."""
