"""Rewards: a score for a response, and whether it is right."""
