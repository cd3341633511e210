"""The task's reward, and a loss that has a fault on a pool which sets FAULTY_POOL, as a vendor's kernel might."""

import os
from dataclasses import replace


def reward(response, answer):
    """Half a point for each of the two words."""
    return sum(said == wanted for said, wanted in zip(response.split(), answer.split(), strict=False)) / 2


def loss(tokens, method):
    from reprise.engines.rl.losses import ppo

    if os.environ.get("FAULTY_POOL"):  # off by one: a response's first token gets the advantage of the one before
        tokens = replace(tokens, advantages=tokens.advantages.roll(1))
    return ppo(tokens, method)
