"""Conversion between Hugging Face folders and checkpoints, in one process and without an accelerator."""
