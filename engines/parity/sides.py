"""The two sides of a comparison: what their runs have shown, and whether they can be compared at all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import differences
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.outputs import SetScore
from reprise.artifacts.recipe.schema import Recipe

_DIFFERENCES_SHOWN = 4


@dataclass(frozen=True)
class RunResult:
    """What one finished run adds to a comparison."""

    run: str
    seed: int
    created: float
    task: Mapping[str, Any]
    """All that decides what it learns, and how that is measured. It must be the same in every run."""
    set_up: Mapping[str, Any]
    """What it ran on. It must be the same in every run of a side."""
    rewards: Sequence[float]
    """By step."""
    scores: Mapping[str, SetScore]

    @property
    def mean_reward(self) -> float:
        return fmean(self.rewards)

    @property
    def final_reward(self) -> float:
        """Over the last quarter of the steps."""
        return fmean(self.rewards[-math.ceil(len(self.rewards) / 4) :])


Side = Sequence[RunResult]
"""The runs of one set-up, one for each seed."""


def require_comparable(first: Side, second: Side) -> None:
    runs = [*first, *second]
    if (twice := _repeated([each.run for each in runs])) is not None:
        raise InputError(f"Run {twice} is named twice, and can count only once. Give each side runs of its own.")
    for other in runs[1:]:
        require_one_task(runs[0].task, other.task, f"Runs {runs[0].run} and {other.run}")
    for side in (first, second):
        require_distinct([each.seed for each in side], f"The runs {', '.join(each.run for each in side)}")
        for other in side[1:]:
            if changes := _changes(side[0].set_up, other.set_up):
                raise InputError(
                    f"Runs {side[0].run} and {other.run} are on one side, but have two set-ups: {changes}. "
                    "The runs of a side may differ only in `seed`."
                )


def require_comparable_training(phases: Sequence[Recipe | TrainJob], subject: str) -> None:
    if phases[-1].algorithm.is_supervised:
        raise InputError(
            f"{subject} ends with `sft`, which has no rewards and no rollouts, and parity compares those. "
            "Use a recipe whose last phase is RL. An `sft` phase before it counts towards the accuracy."
        )
    for number, phase in enumerate(phases):
        if phase.train.max_minutes:
            key = f"{f'phases.{number}.' * (len(phases) > 1)}train.max_minutes"
            raise InputError(
                f"{subject} has a time budget, in which a faster set-up trains more. "
                f"Give the length in steps or epochs, and set {key}=null."
            )


def require_one_task(first: Mapping[str, Any], second: Mapping[str, Any], subjects: str) -> None:
    if changes := _changes(first, second):
        raise InputError(
            f"{subjects} are not of one recipe: {changes}. "
            "Change only the pool, the engines, the precision, the layout and the memory settings."
        )


def require_distinct(seeds: Sequence[int], subject: str) -> None:
    if (twice := _repeated(seeds)) is not None:
        raise InputError(f"{subject} repeat the seed {twice}, which would hide how runs vary. Use each seed once.")


def own_set_up(side: Side, other: Side) -> dict[str, Any]:
    """The settings in which `side` differs from `other`."""
    ours, theirs = side[0].set_up, other[0].set_up
    return {key: ours.get(key) for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key)}


def _repeated(values: Sequence[object]) -> object | None:
    return next((value for value in values if values.count(value) > 1), None)


def _changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    changes = differences(first, second)
    more = len(changes) - _DIFFERENCES_SHOWN
    return "; ".join(changes[:_DIFFERENCES_SHOWN]) + f"; and {more} more" * (more > 0)
