"""Showing a run as it goes: the console, trackers, notebook plots and profiles."""
