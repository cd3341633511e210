"""A layout for a given number of devices."""

from collections.abc import Iterator
from functools import cache
from itertools import product

from reprise.artifacts.errors import InputError
from reprise.engines.planning.job import Change, Job
from reprise.engines.planning.options import MOST_DEVICES, Options, larger_pods
from reprise.engines.planning.plan import MARGIN
from reprise.engines.planning.roles import scorers_of
from reprise.engines.planning.savings import fewest_savings, generator_savings, strongest, trainer_savings
from reprise.engines.rl.placement import Devices
from reprise.engines.trainers.support import require_replay, require_settings

# Where the devices are a host's processors, each is a process.
_MOST_PROCESSES = 64


def propose(job: Job, devices: int) -> Change | None:
    """It keeps the batch and the lengths. If it can, it uses every device, and leaves the margin free."""
    most = _MOST_PROCESSES if job.on_host else MOST_DEVICES
    if not 1 <= devices <= most:
        raise InputError(f"`--devices` is {devices}. Give a number from 1 to {most}.")
    require_settings(job.recipe.train)
    require_replay(job.recipe.train, job.model.outline)
    for may_idle, share in product((False, True), (1 - MARGIN, 1)):
        options = Options(job, share)
        used = Devices.of(job.recipe)
        if used.in_use == devices and (used.ranks == devices or not job.is_supervised) and options.fits(job):
            return larger_pods(job)
        for first in _scorers(job, options):
            if (change := _divide(job.changed(first), devices, may_idle, options)) is not None:
                change = job.differing({**first, **change})
                return {**change, **larger_pods(job.changed(change))}
    return None


def _scorers(job: Job, options: Options) -> Iterator[Change]:
    """The trainer's ranks do their work, unless a teacher does not fit there."""
    none = {"devices": 0, "tensor": 1, "pipeline": 1}
    yield (
        alone := {f"placement.{key}.{name}": n for key in scorers_of(job) for name, n in none.items()}
        | {"pool.spare_devices": 0}
    )
    if job.recipe.algorithm.teacher.path:
        apart = alone | {f"placement.reference.{name}": 1 for name in none}
        if (layout := next(options.scorer_layouts(job.changed(apart), "reference"), None)) is not None:
            yield {**apart, **layout}


def _divide(job: Job, devices: int, may_idle: bool, options: Options) -> Change | None:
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
                split |= {"rollout.sync": "disk"} if colocated and not job.accelerator.shared_device_backend else {}
            for layout in fitting(ranks):
                moved = job.changed(change := {**split, **layout})
                moved = moved.changed(nodes := options.nodes_for(moved))
                savings = [*trainer_savings(moved), *generator_savings(moved)]
                if options.fits(moved.changed(strongest(savings))):
                    return {**change, **nodes, **(fewest_savings(moved, savings, options.fits) or {})}
    return None


def _replicas(job: Job, options: Options) -> list[Change]:
    """The smallest that holds the recipe's cache, and then the smallest that holds any."""
    sizes, thrifty = list(options.replica_sizes(job)), job.changed(strongest(generator_savings(job)))
    smallest = [
        next((size for size in sizes if options.replica_fits(each.changed(size))), None) for each in (job, thrifty)
    ]
    return [size for size in reversed(sizes) if size in smallest]
