"""`finetune doctor`: does this machine train correctly, and how fast? Start reading at `examination.py`."""
