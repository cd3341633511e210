"""The smallest change that makes a job fit: the fewest more devices, and then the fewest keys."""

import math

from reprise.engines.planning.job import Change, Job
from reprise.engines.planning.options import Options, larger_pods
from reprise.engines.planning.plan import MARGIN
from reprise.engines.planning.roles import scorers_of
from reprise.engines.planning.savings import fewest_savings, generator_savings, host_savings, strongest, trainer_savings
from reprise.engines.rl.placement import Devices

_ADAPTERS = {"train.backend": "fsdp", "train.lora.rank": 16, "train.parallel.tensor": 1, "train.parallel.pipeline": 1}


def smallest_change(job: Job) -> Change | None:
    """It leaves the margin free, unless that takes more devices. Adapters come last: they change what is learnt."""

    def devices(change: Change) -> int:
        return max(Devices.of(each.recipe).in_use for each in (job, job.changed(change)))

    if Options(job, 1).fits(job):
        return larger_pods(job)
    for first in ({}, job.differing(_ADAPTERS)) if job.trains and not job.recipe.train.lora.rank else ({},):
        found = (_search(job.changed(first), Options(job, share)) for share in (1 - MARGIN, 1))
        if changes := [{**first, **change} for change in found if change is not None]:
            change = job.differing(min(changes, key=devices))
            return {**change, **larger_pods(job.changed(change))}
    return None


def _search(job: Job, options: Options) -> Change | None:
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


def _fewest_keys(job: Job, layouts: list[Change], options: Options) -> Change | None:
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


def _room_for_others(job: Job, options: Options) -> Change | None:
    """More devices for a replica or a scorer that no saving would make fit."""
    thrifty = job.changed(strongest([*trainer_savings(job), *generator_savings(job)]))
    sizes = (size for size in ({}, *options.replica_sizes(job)) if options.replica_fits(thrifty.changed(size)))
    changes = [next(sizes, None), *(next(options.scorer_layouts(thrifty, key), None) for key in scorers_of(job))]
    if None in changes:
        return None
    return {key: value for change in changes for key, value in (change or {}).items()}
