"""A recipe's layout on fewer devices. Every kind of parallelism that it has stays."""

import math
import os
from dataclasses import dataclass

import psutil

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.rollout import Placement, RefWorkerPlacement
from reprise.artifacts.recipe.sections.train import Parallel

_MOST_GIB = 16
# Measured by benchmarks/rehearsals.py: the servers, Ray and the job, and then each rank of a trainer or a generator.
_BASE_GIB, _GIB_EACH = 2.5, 0.7
# With more, the imports alone take minutes.
_RANKS_ON_A_CORE = 4
_REPLICA = ("rollout", "tensor")
_TRAINER, _WORKERS = "trainer", ("reference", "old_policy")
_Degrees = dict[tuple[str, str], int]


@dataclass(frozen=True)
class Room:
    """What this machine has free for a rehearsal."""

    free_gib: float
    ranks: float = math.inf
    """The most ranks that start in reasonable time."""

    @classmethod
    def here(cls, *, patient: bool) -> "Room":
        ranks = math.inf if patient else _RANKS_ON_A_CORE * len(os.sched_getaffinity(0))
        return cls(psutil.virtual_memory().available / 2**30, ranks)

    def holds(self, layout: "Layout") -> bool:
        return layout.gib <= min(_MOST_GIB, self.free_gib) and layout.ranks <= self.ranks


@dataclass(frozen=True)
class Layout:
    trainer: Parallel
    replica: int
    """The tensor-parallel ranks of the only generator replica."""
    placement: Placement
    is_supervised: bool = False
    """The replica then starts when the trainer has gone."""

    @classmethod
    def within(cls, room: Room, recipe: Recipe) -> "Layout":
        """Lowers the largest degree until the room holds the processes. None goes below 2."""
        degrees = _degrees_of(recipe)
        while not room.holds(layout := cls._of(degrees, recipe)) and max(degrees.values()) > 2:
            largest = max(degrees, key=degrees.__getitem__)
            degrees[largest] = max(2, degrees[largest] // 2)
        if layout.gib > room.free_gib:
            raise InputError(
                f"With no degree above 2, the rehearsal needs about {layout.gib:.0f} GiB, and {room.free_gib:.1f} are "
                "free. Free some memory, or leave out a kind of parallelism, as with train.parallel.pipeline=1."
            )
        return layout

    @classmethod
    def _of(cls, degrees: _Degrees, recipe: Recipe) -> "Layout":
        def layout_of(role: str) -> Parallel:
            least = Parallel(**{kind: degree for (owner, kind), degree in degrees.items() if owner == role})
            # Copies of the model are replicas too. Two show that they agree, and experts may call for more.
            whole = _layouts_of(recipe)[role]
            has_spare_copies = whole.copies > whole.model_copy(update={"data": None}).copies
            return least.model_copy(update={"data": max(least.copies, 1 + has_spare_copies)})

        workers = {role: layout_of(role) for role in _layouts_of(recipe)}
        trainer, is_supervised = workers.pop(_TRAINER), recipe.algorithm.is_supervised
        colocate = recipe.placement.colocate
        placed = {
            role: RefWorkerPlacement(devices=each.ranks, tensor=each.tensor, pipeline=each.pipeline)
            for role, each in workers.items()
        }
        replica = min(degrees[_REPLICA], trainer.ranks) if colocate and not is_supervised else degrees[_REPLICA]
        return cls(trainer, replica, Placement(colocate=colocate, **placed), is_supervised)

    @property
    def gib(self) -> float:
        return _BASE_GIB + _GIB_EACH * self.ranks

    @property
    def ranks(self) -> int:
        """A replica on the trainer's devices has processes of its own all the same."""
        others = sum(layout.ranks for layout in self.of_ranks)
        return max(self.replica, others) if self.is_supervised else self.replica + others

    @property
    def of_ranks(self) -> list[Parallel]:
        """The layout of the trainer, and of each reference worker that has devices."""
        workers = (getattr(self.placement, role) for role in _WORKERS)
        return [self.trainer, *(worker.layout for worker in workers if worker.devices)]


def _layouts_of(recipe: Recipe) -> dict[str, Parallel]:
    workers = {role: getattr(recipe.placement, role) for role in _WORKERS}
    return {role: each.layout for role, each in workers.items() if each.devices} | {_TRAINER: recipe.train.parallel}


def _degrees_of(recipe: Recipe) -> _Degrees:
    """Among equals the first is lowered first, so the trainer's come last."""
    degrees = {_REPLICA: max(recipe.rollout.sizes(recipe.rollout.replicas))}
    for role, layout in _layouts_of(recipe).items():
        degrees |= {(role, kind): getattr(layout, kind) for kind in ("expert", "pipeline", "context", "tensor")}
    return degrees
