"""Reinforcement learning: the loop and its parts."""
