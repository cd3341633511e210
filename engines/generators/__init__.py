"""Generators: they turn prompts into rollouts."""
