"""Placement: how many devices the trainer, the reference and the generators take, and on which nodes they fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.rollout import Placement, Rollout
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.rl.methods import Method

DeviceT = TypeVar("DeviceT")


@dataclass(frozen=True)
class Devices:
    """The devices of one phase, colocated or disaggregated. It needs neither Ray nor torch."""

    trainer: Parallel
    rollout: Rollout
    placement: Placement
    pool: Pool
    staleness: int
    supervised: bool
    """In SFT the generators run only for evaluation, after the trainer has ended."""

    @classmethod
    def of(cls, source: Recipe | TrainJob) -> "Devices":
        train, rollout, is_supervised = source.train, source.rollout, source.algorithm.is_supervised
        return cls(
            train.parallel, rollout, source.placement, source.pool, rollout.staleness_under(train), is_supervised
        )

    @property
    def ranks(self) -> int:
        """The ranks of the trainer, the reference and the old policy together."""
        return self.trainer.ranks + self.placement.reference.devices + self.placement.old_policy.devices

    @property
    def tensor_groups(self) -> list[int]:
        """The size of each tensor-parallel group of those ranks. A group communicates too much to span nodes."""
        workers = [self.placement.reference, self.placement.old_policy]
        layouts = [self.trainer, *(worker.layout for worker in workers if worker.devices)]
        return [layout.tensor for layout in layouts for _ in range(layout.ranks // layout.tensor)]

    @property
    def replicas(self) -> list[int]:
        """The size of each replica that the run starts with. Empty if they use the trainer's devices."""
        return [] if self.placement.colocate or self.supervised else self.rollout.sizes(self.rollout.replicas)

    @cached_property
    def in_use(self) -> int:
        if self.supervised:
            return max(self.ranks, self.rollout.devices(self.rollout.replicas))
        return self.ranks + sum(self.replicas)

    @cached_property
    def per_node(self) -> int:
        share = -(-(self.in_use + self.pool.spare_devices) // self.pool.nodes)
        # Trainer and generators each have the whole pool in turn, and may not divide it alike.
        sides = [self.tensor_groups, self.rollout.sizes(self.rollout.replicas)] if self.supervised else []
        while not all(all(_largest_first(side, [range(share)] * self.pool.nodes)) for side in sides):
            share += 1
        return share

    def busy_beside(self, own: int) -> int:
        """How many processes compute at once while one side (trainer or generators) computes with its `own`."""
        return self.in_use if self._overlapping or (self.pool.fixed_cores and not self.supervised) else own

    @property
    def shares_cores(self) -> bool:
        """Whether the roles borrow each other's idle cores.

        Not if a role has several ranks: with different thread counts, their copies of the weights could round apart.
        """
        roles = [self.trainer.ranks, self.placement.reference.devices, self.placement.old_policy.devices]
        return self._overlapping and not self.pool.fixed_cores and max(*roles, *self.rollout.tensor) == 1

    @property
    def _overlapping(self) -> bool:
        return self.staleness > 0 and not self.placement.colocate and not self.supervised

    def assign(self, replicas: int) -> tuple[list[Sequence[int]], list[Sequence[int]]]:
        """The devices of each of `tensor_groups`, and of each replica. One that does not fit gets none.

        Devices are numbered node after node. Ray may find another way to fit them.
        """
        sizes, groups, per_node = self.rollout.sizes(replicas), self.tensor_groups, self.per_node
        nodes = [range(node * per_node, (node + 1) * per_node) for node in range(self.pool.nodes)]
        if self.supervised:
            return _largest_first(groups, nodes), _largest_first(sizes, nodes)
        if not self.placement.colocate:
            fitted = _largest_first([*groups, *sizes], nodes)
            return fitted[: len(groups)], fitted[len(groups) :]
        fitted = _largest_first(groups, nodes)
        trainers = {device for group in fitted[: self.trainer.ranks // self.trainer.tensor] for device in group}
        return fitted, first_fit(sizes, [[device for device in node if device in trainers] for node in nodes])

    def require_room_for(self, replicas: int) -> None:
        needed, nodes, ranks = self.rollout.devices(replicas), range(self.pool.nodes), self.trainer.ranks
        if self.placement.colocate and needed > ranks and not self.supervised:
            raise InputError(
                f"The replicas need {needed} devices, but with `placement.colocate` they have only the trainer's "
                f"{ranks}. Ask for fewer or smaller replicas, or raise `train.parallel.data`."
            )
        is_apart = not self.placement.colocate and not self.supervised
        if is_apart and (short := self.ranks + needed - self.per_node * len(nodes)) > 0:
            raise InputError(f"The pool lacks {short} devices for {replicas} replicas. Raise `pool.spare_devices`.")
        groups, placed = self.assign(replicas)
        if not all([*groups, *placed]):
            raise InputError(
                f"The devices of a replica or a tensor-parallel group must be on one node, and {len(nodes)} nodes with "
                f"{self.per_node} each leave no room for that. Lower `pool.nodes`, `rollout.tensor` or "
                "`train.parallel.tensor`, or raise `pool.spare_devices`."
            )


def first_fit(sizes: Sequence[int], nodes: Iterable[Sequence[DeviceT]]) -> list[Sequence[DeviceT]]:
    """First-fit bin packing: for each size, that many devices of one node, or none if no node has room."""
    free, fitted = list(nodes), list[Sequence[DeviceT]]()
    first_with_room: dict[int, int] = {}  # nodes only fill up, so no search need start further back
    for size in sizes:
        later = range(first_with_room.get(size, 0), len(free))
        node = first_with_room[size] = next((node for node in later if len(free[node]) >= size), len(free))
        fitted.append(free[node][:size] if node < len(free) else ())
        if node < len(free):
            free[node] = free[node][size:]
    return fitted


def _largest_first(sizes: Sequence[int], nodes: Iterable[Sequence[int]]) -> list[Sequence[int]]:
    """First-fit decreasing. The result is in the order of `sizes`."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    fitted = dict(zip(order, first_fit([sizes[index] for index in order], nodes), strict=True))
    return [fitted[index] for index in range(len(sizes))]


def require_useful_ref_workers(placement: Placement, method: Method, updates_per_step: int) -> None:
    if placement.reference.devices and not method.needs_reference:
        raise InputError("`placement.reference` would have no work. Remove it, or set `algorithm.kl.coefficient`.")
    if placement.old_policy.devices and (method.correction == "in_ratio" or updates_per_step == 1):
        raise InputError(
            "`placement.old_policy` would have no work: old log-probabilities are computed again only with "
            "`train.updates_per_step` above 1 and an `algorithm.correction.mode` other than `in_ratio`. Remove it."
        )
