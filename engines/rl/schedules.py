"""The learning-rate schedule (warm-up, then constant, linear or cosine), as a function of the update. No torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from reprise.artifacts.errors import InputError

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.train import Optimizer, Train


def learning_rate(
    update: int, updates_per_step: int, horizon: int, settings: Optimizer, time_share: float = 0.0
) -> float:
    """`update` counts from 0, and `horizon` is the step at which the decay ends. Until then, no rate is 0.

    Where more of the time budget is spent than of the steps, the decay follows that.
    """
    warmup, end = settings.warmup_steps * updates_per_step, horizon * updates_per_step
    if update < warmup:
        return settings.learning_rate * (update + 1) / warmup
    if settings.decay == "constant":
        return settings.learning_rate
    done = min(1, max(time_share, (update - warmup) / (end - warmup)))
    left = 1 - done if settings.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.min_learning_rate + left * (settings.learning_rate - settings.min_learning_rate)


def first_horizon(train: Train) -> int:
    return train.optimizer.decay_until or train.last_step


def horizon_warning(horizon: int, train: Train) -> str | None:
    """Raises if the steps that a retry has added would have a rate of 0."""
    if train.optimizer.decay == "constant" or horizon == first_horizon(train):
        return None
    if train.last_step > horizon and not train.optimizer.min_learning_rate:
        raise InputError(
            f"The learning rate's decay ends at step {horizon}, as it did at the first start, so later steps would "
            f"learn nothing. Set `train.optimizer.decay_until={train.last_step}`, which trains afresh."
        )
    return (
        f"The learning rate's decay still ends at step {horizon}, as it did at the first start, and the rate is "
        f"{train.optimizer.min_learning_rate:g} after it. A new `train.optimizer.decay_until` trains afresh."
    )


def require_schedule(train: Train) -> None:
    settings = train.optimizer
    if settings.decay == "constant":
        if settings.decay_until or settings.min_learning_rate:
            raise InputError(
                "`train.optimizer.decay` is `constant`, so `decay_until` and `min_learning_rate` have no effect. "
                "Set it to `linear` or `cosine`."
            )
    elif settings.min_learning_rate > settings.learning_rate:
        raise InputError("`train.optimizer.min_learning_rate` is above `learning_rate`. Lower it.")
    elif settings.warmup_steps >= first_horizon(train):
        raise InputError(
            f"`train.optimizer.warmup_steps` is {settings.warmup_steps}, but the decay is to end at step "
            f"{first_horizon(train)}. Lower it, or set a later `train.optimizer.decay_until`."
        )
