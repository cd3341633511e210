"""Finds where a response states its answer."""
