"""Compares finished runs for parity."""
