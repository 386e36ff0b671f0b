"""Trains the miniature pipeline from nothing: `python -m finetune.demo.pretrain FOLDER`."""
