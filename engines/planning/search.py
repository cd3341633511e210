"""Searches for a layout: one for a given number of devices, or the smallest change that makes a job fit."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

from reprise.artifacts.errors import InputError
from reprise.engines.planning.generator import full_cache_tokens
from reprise.engines.planning.job import Change, Job
from reprise.engines.planning.options import (
    MOST_DEVICES,
    SearchSpace,
    fewest_savings,
    generator_savings,
    host_savings,
    larger_pods,
    strongest,
    trainer_savings,
)
from reprise.engines.planning.plan import MARGIN, ref_workers_of
from reprise.engines.pools.placement import Devices
from reprise.engines.trainers.backends import backend_for, require_settings

# Where the devices are a host's processors, each is a process.
_MOST_PROCESSES = 64
_ADAPTERS = {"train.lora.rank": 16, "train.parallel.tensor": 1, "train.parallel.pipeline": 1}


def propose(job: Job, devices: int) -> Change | None:
    """A layout for that many devices, with the same batch and lengths. If it can, it uses all and leaves the margin."""
    most = _MOST_PROCESSES if job.on_host else MOST_DEVICES
    if not 1 <= devices <= most:
        raise InputError(f"`--devices` is {devices}. Give a number from 1 to {most}.")
    require_settings(job.recipe.train)
    job.trainer.require_replay(job.recipe.train, job.model.config)
    for may_idle, share in product((False, True), (1 - MARGIN, 1)):
        options = SearchSpace(job, share)
        used = Devices.of(job.recipe)
        if used.in_use == devices and (used.ranks == devices or not job.is_supervised) and options.fits(job):
            return larger_pods(job)
        for first in _ref_workers(job, options):
            if (change := _divide(job.changed(first), devices, may_idle, options)) is not None:
                change = job.differing({**first, **change})
                return {**change, **larger_pods(job.changed(change))}
    return None


def _ref_workers(job: Job, options: SearchSpace) -> Iterator[Change]:
    """The trainer's ranks do their work, unless a teacher does not fit there."""
    none = {"devices": 0, "tensor": 1, "pipeline": 1}
    yield (
        alone := {f"placement.{key}.{name}": n for key in ref_workers_of(job) for name, n in none.items()}
        | {"pool.spare_devices": 0}
    )
    if job.recipe.algorithm.teacher.path:
        apart = alone | {f"placement.reference.{name}": 1 for name in none}
        if (layout := next(options.ref_worker_layouts(job.changed(apart), "reference"), None)) is not None:
            yield {**apart, **layout}


def _divide(job: Job, devices: int, may_idle: bool, options: SearchSpace) -> Change | None:
    devices -= job.recipe.placement.reference.devices
    layouts = {ranks: each for ranks, each in options.trainer_layouts(job).items() if ranks <= devices}
    replicas = _replicas(job, options)

    def preference(split: tuple[Change, int, bool]) -> tuple[int, bool, float]:
        """The fewest idle devices, the recipe's own placement, and then half of them for each side."""
        replica, ranks, colocated = split
        idle = devices - ranks if colocated else (devices - ranks) % replica["rollout.tensor"][0]
        return idle, colocated != job.recipe.placement.colocate, abs(ranks - devices / 2)

    # In SFT the evaluation follows on the trainer's devices, which divides them as colocation does.
    placements = (True,) if job.is_supervised else (False, True)
    splits = [(replica, ranks, colocated) for replica in replicas for ranks in layouts for colocated in placements]

    @cache
    def fitting(ranks: int) -> list[Change]:
        """Those that need no saving come first."""
        moved = [(layout, job.changed(layout)) for layout in layouts[ranks]]
        moved = [
            (layout, each)
            for layout, each in moved
            if options.trainer_fits(each.changed(strongest(trainer_savings(each))))
        ]
        return [layout for layout, _ in sorted(moved, key=lambda pair: not options.trainer_fits(pair[1]))]

    splits = [split for split in splits if bool(preference(split)[0]) == may_idle]
    for replica, ranks, colocated in sorted(splits, key=preference):
        if count := (ranks if colocated else devices - ranks) // replica["rollout.tensor"][0]:
            split = {**replica, "rollout.replicas": count}
            if not job.is_supervised:
                split["placement.colocate"] = colocated
                split |= {"rollout.sync": "disk"} if colocated and not job.accelerator.has_ipc else {}
            for layout in fitting(ranks):
                moved = job.changed(change := {**split, **layout})
                moved = moved.changed(nodes := options.nodes_for(moved))
                savings = [*trainer_savings(moved), *generator_savings(moved)]
                if options.fits(moved.changed(strongest(savings))):
                    return {**change, **nodes, **(fewest_savings(moved, savings, options.fits) or {})}
    return None


def _replicas(job: Job, options: SearchSpace) -> list[Change]:
    """The smallest that holds the recipe's cache, and then the smallest that holds any."""
    # Responses are shorter than the longest, and do not all end together.
    roomy = job.changed({"rollout.cache_tokens": job.cache_tokens or full_cache_tokens(job) // 2})
    sizes, thrifty = list(options.replica_sizes(job)), job.changed(strongest(generator_savings(job)))
    smallest = [
        next((size for size in sizes if options.replica_fits(each.changed(size))), None) for each in (roomy, thrifty)
    ]
    return [size for size in reversed(sizes) if size in smallest]


def smallest_change(job: Job) -> Change | None:
    """The change that makes a job fit with the fewest more devices, and then with the fewest keys.

    It leaves the margin free, unless that takes more devices. LoRA comes last, since it changes what is learnt.
    """

    def devices(change: Change) -> int:
        return max(Devices.of(each.recipe).in_use for each in (job, job.changed(change)))

    if SearchSpace(job, 1).fits(job):
        return larger_pods(job)
    adapters = {"train.backend": backend_for(job.model.config, ["lora"]).name, **_ADAPTERS}
    for first in ({}, job.differing(adapters)) if job.trains and not job.recipe.train.lora.rank else ({},):
        found = (_search(job.changed(first), SearchSpace(job, share)) for share in (1 - MARGIN, 1))
        if changes := [{**first, **change} for change in found if change is not None]:
            change = job.differing(min(changes, key=devices))
            return {**change, **larger_pods(job.changed(change))}
    return None


def _search(job: Job, options: SearchSpace) -> Change | None:
    if (others := _room_for_others(job, options)) is None:
        return None
    job, own = job.changed(others), job.recipe.train.parallel.ranks
    by_ranks = options.trainer_layouts(job) if job.trains else {}
    # More processes on one host only need more of its memory, so there a layout may shrink instead.
    others_ranks = (
        [ranks for ranks in reversed(by_ranks) if ranks < own] if job.on_host else [r for r in by_ranks if r > own]
    )
    for layouts in ([{}, *by_ranks.get(own, [])], *(by_ranks[ranks] for ranks in others_ranks)):
        if (best := _fewest_keys(job, layouts, options)) is not None:
            return {**others, **best}
    return None


def _fewest_keys(job: Job, layouts: list[Change], options: SearchSpace) -> Change | None:
    """The layouts have the same number of ranks."""
    best: Change | None = None
    for layout in sorted(map(job.differing, layouts), key=len):
        moved = job.changed(layout)
        nodes = {key: count for key, count in options.nodes_for(moved).items() if count > job.recipe.pool.nodes}
        if (keys_left := (math.inf if best is None else len(best)) - len(layout) - len(nodes)) <= 0:
            break
        savings = [*trainer_savings(moved), *generator_savings(moved), *host_savings(moved)]
        if options.trainer_fits(thrifty := moved.changed({**nodes, **strongest(savings)})) and options.fits(thrifty):
            saved = fewest_savings(moved.changed(nodes), savings, options.fits, fewer_than=keys_left)
            best = best if saved is None else {**layout, **nodes, **saved}
    return best


def _room_for_others(job: Job, options: SearchSpace) -> Change | None:
    """More devices for a replica or a reference worker that no saving would make fit."""
    thrifty = job.changed(strongest([*trainer_savings(job), *generator_savings(job)]))
    sizes = (size for size in ({}, *options.replica_sizes(job)) if options.replica_fits(thrifty.changed(size)))
    changes = [
        next(sizes, None),
        *(next(options.ref_worker_layouts(thrifty, key), None) for key in ref_workers_of(job)),
    ]
    if None in changes:
        return None
    return {key: value for change in changes for key, value in (change or {}).items()}
