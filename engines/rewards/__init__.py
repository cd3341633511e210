"""Rewards: a score for a response, and whether it is right.

`Grader` sends each response to a worker process. There, `CompositeReward` calls the rewards that the recipe names:
those in `builtin/`, or a user's function.
"""
