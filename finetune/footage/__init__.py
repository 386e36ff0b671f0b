"""From raw footage to a table of captioned shots, and the contact sheet that shows it.

Decoding workers import this package, so it loads no torch.
"""
