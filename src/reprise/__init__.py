"""Reprise: retrain language models with reinforcement learning, as one repeatable pipeline."""
