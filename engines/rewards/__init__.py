"""Rewards: a score for a response, and whether it is right.

A recipe's reward has one part or several: those in `builtin/`, or a user's function. `Grader` asks the parts that are
services itself, sends the response to a worker process for the others, and has `composite.py` sum their scores.
"""
