"""A sweep's plan, and the results of its trials so far."""

import itertools
import math
from statistics import fmean
from typing import Literal

from pydantic import BaseModel


class Axis(BaseModel):
    """One recipe key, with a list of values or a range."""

    key: str
    values: tuple[str, ...] = ()
    low: float = 0
    high: float = 0
    is_log: bool = False
    is_whole: bool = False

    @property
    def extremes(self) -> tuple[str, ...]:
        """The values that must be valid for all to be."""
        return self.values or tuple(str(int(end) if self.is_whole else end) for end in (self.low, self.high))


class SweepPlan(BaseModel):
    axes: tuple[Axis, ...]
    seeds: tuple[int, ...]
    trials: int
    """How many settings are tried, each with every seed."""
    stops_early: bool = True
    directory: str
    """Where relative paths among the values start."""

    @property
    def grid(self) -> list[tuple[str, ...]]:
        """Empty if any axis is a range."""
        return list(itertools.product(*(axis.values for axis in self.axes)))

    @property
    def is_whole_grid(self) -> bool:
        return self.trials == math.prod(len(axis.values) for axis in self.axes)


class Trial(BaseModel):
    values: dict[str, str]
    runs: list[str] = []
    """One for each seed that has begun."""
    state: Literal["running", "completed", "stopped", "failed"] = "running"
    scores: list[float] = []
    """Each finished run's best validation score. For SFT, that is the negative loss."""
    curve: dict[int, float] = {}
    """The first seed's validation scores by step, which decide whether later trials stop early."""

    @property
    def score(self) -> float | None:
        return fmean(self.scores) if self.state == "completed" else None

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]


class Sweep(BaseModel):
    plan: SweepPlan
    inputs: dict[str, str] = {}
    """Digests of the user's files when the first trial began."""
    trials: list[Trial] = []
    winner: str | None = None
    """The run that has gone on to the gate's sets."""
