"""Trainers: they turn batches of rollouts into new weights."""
