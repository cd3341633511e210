"""A recipe's layout on fewer devices. Every kind of parallelism that it has stays."""

import os
from dataclasses import dataclass

import psutil

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Parallel, Placement, Recipe, Scorer

_MOST_GIB = 16
# Measured by benchmarks/rehearsals.py: the servers, Ray and the job, and then each rank of a trainer or a generator.
_BASE_GIB, _GIB_EACH = 4.0, 0.7
_STARTS_ON_A_CORE = 4
_REPLICA = ("rollout", "tensor")
_SCORERS = ("reference", "old_policy")
_Degrees = dict[tuple[str, str], int]


@dataclass(frozen=True)
class Room:
    """In ranks, each of which is a process."""

    wanted: int
    most: int

    @classmethod
    def here(cls) -> "Room":
        free_gib = psutil.virtual_memory().available / 2**30
        within_budget, most = (int((gib - _BASE_GIB) / _GIB_EACH) for gib in (min(_MOST_GIB, free_gib), free_gib))
        return cls(min(within_budget, _STARTS_ON_A_CORE * len(os.sched_getaffinity(0))), max(2, most))


@dataclass(frozen=True)
class Layout:
    trainer: Parallel
    replica: int
    """The ranks of the only one."""
    placement: Placement

    @classmethod
    def within(cls, room: Room, recipe: Recipe) -> "Layout":
        """Lowers the largest degree until the ranks are as few as wanted, or none is above 2."""
        degrees = _degrees_of(recipe)
        while (layout := cls._of(degrees, recipe)).ranks > room.wanted and max(degrees.values()) > 2:
            largest = max(degrees, key=degrees.__getitem__)
            # What is lowered is even afterwards, which leaves the experts something to be divided among.
            degrees[largest] = 2 if degrees[largest] % 4 else degrees[largest] // 2
        if layout.ranks > room.most:
            raise InputError(
                f"With no degree above 2 the rehearsal has {layout.ranks} processes, and this machine has free memory "
                f"for {room.most}. Free some, or leave out a kind of parallelism, as with train.parallel.pipeline=1."
            )
        return layout

    @classmethod
    def _of(cls, degrees: _Degrees, recipe: Recipe) -> "Layout":
        def own(role: str) -> dict[str, int]:
            return {kind: degree for (owner, kind), degree in degrees.items() if owner == role}

        trainer, colocate = Parallel(**own("train")), recipe.placement.colocate
        stage = trainer.ranks // trainer.pipeline
        expert = max(each for each in range(1, recipe.train.parallel.expert + 1) if stage % each == 0)
        scorers = {}
        for role in filter(own, _SCORERS):
            layout = Parallel(**own(role))
            scorers[role] = Scorer(devices=layout.ranks, tensor=layout.tensor, pipeline=layout.pipeline)
        replica = min(degrees[_REPLICA], trainer.ranks) if colocate else degrees[_REPLICA]
        return cls(trainer.model_copy(update={"expert": expert}), replica, Placement(colocate=colocate, **scorers))

    @property
    def ranks(self) -> int:
        """A replica on the trainer's devices has processes of its own all the same."""
        return self.replica + sum(layout.ranks for layout in self.of_ranks)

    @property
    def of_ranks(self) -> list[Parallel]:
        """The trainer's, and those of the scorers that have devices."""
        scorers = (getattr(self.placement, role) for role in _SCORERS)
        return [self.trainer, *(scorer.layout for scorer in scorers if scorer.devices)]


def _degrees_of(recipe: Recipe) -> _Degrees:
    """Among equals the first is lowered first, so the trainer's come last."""
    scorers = {role: getattr(recipe.placement, role) for role in _SCORERS}
    layouts = {role: scorer.layout for role, scorer in scorers.items() if scorer.devices}
    degrees = {_REPLICA: max(recipe.rollout.sizes(recipe.rollout.replicas))}
    for role, layout in (layouts | {"train": recipe.train.parallel}).items():
        degrees[role, "data"] = layout.copies
        degrees |= {(role, kind): getattr(layout, kind) for kind in ("pipeline", "context", "tensor")}
    return degrees
