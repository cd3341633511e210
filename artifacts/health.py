"""What a checkpoint keeps of a run's latest rewards or losses, so that a collapse is also seen across a resume."""

from typing import NamedTuple

from pydantic import BaseModel

WINDOW_STEPS, WINDOW_GROUPS = 10, 128
"""Rewards are averaged over the fewest steps that have both."""


class GroupReward(NamedTuple):
    draw: int
    mean: float
    lowest: float
    right: float
    is_flat: bool
    version: int
    """Of the oldest weights that wrote any of it."""


class Health(BaseModel):
    good_step: int = 0
    """The weights of this step have been seen to do well."""
    is_falling: bool = False
    latest: list[list[GroupReward]] = []
    """By the step at which they were counted."""
    waiting: list[GroupReward] = []
    """For a group that was drawn before them."""
    best: list[GroupReward] = []
    """The window with the highest mean."""
    opening: float | None = None
    """The mean of the first window."""
    floor: float = 0.0
    """What a bad response earns."""
    losses: list[float] = []
    best_loss: float | None = None
