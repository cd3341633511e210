"""Finds where a response states its final answer. Several rewards share this."""
