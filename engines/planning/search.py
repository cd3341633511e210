"""Searches for a layout: one for a given number of devices, or the smallest change that makes a job fit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, product

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.layouts import require_replicas
from reprise.engines.planning.footprint import GIB, Footprint
from reprise.engines.planning.generator import fewest_ranks, generator_footprint, static_share
from reprise.engines.planning.job import Change, Job
from reprise.engines.planning.plan import MARGIN, Plan, scorer_footprints, scorers_of, trainer_footprints
from reprise.engines.planning.rules import longest_response
from reprise.engines.pools.placement import Devices
from reprise.engines.trainers.support import require_ranks, require_replay, require_settings

# JOINED: The layouts that a search can choose from, and the tests that it puts them to.
MOST_DEVICES = 1024
_MOST_STAGES = 16
_CONTEXTS = (1, 2, 4, 8)


class Options:
    def __init__(self, job: Job, share: float) -> None:
        """Nothing may take more than that share of its memory."""
        self._share = share
        self._room = share * job.memory if job.memory else math.inf
        self.node = max(job.per_host, Devices.of(job.recipe).per_node)
        """A recipe does not say how many devices a host has, only how many it uses."""

    def fits(self, job: Job) -> bool:
        """A pod's limit does not count, since `larger_pods` raises it."""
        try:
            return all(load.share <= self._share for load in Plan(job).device_loads)
        except InputError:
            return False

    def trainer_fits(self, job: Job) -> bool:
        """Far quicker than `fits`, and needed for it."""
        return not job.trains or self._hold(lambda: trainer_footprints(job))

    def replica_fits(self, job: Job) -> bool:
        footprint, share = generator_footprint(job, min(job.recipe.rollout.tensor)), static_share(job) or 1
        return footprint.peak <= self._room and sum(footprint.held.values()) <= share * self._room

    def replica_sizes(self, job: Job) -> Iterator[Change]:
        for size in range(step := fewest_ranks(job), self.node + 1, step):
            rollout = job.changed(change := {"rollout.tensor": (size,)}).recipe.rollout
            if _passes(require_replicas, job.model.model_config, rollout):
                yield change

    def scorer_layouts(self, job: Job, key: str) -> Iterator[Change]:
        """Those that fit: the recipe's, and then others from the fewest devices on."""
        own, model = (
            getattr(job.recipe.placement, key),
            (job.reference if key == "reference" else job.model).model_config,
        )
        cuts = sorted(self._cuts(job, model.kv_heads, model.layers), key=math.prod)
        shapes = [(max(own.devices - own.devices % (t * p), t * p), t, p) for t, p in cuts]
        shapes += [
            (own.devices << doubling, own.tensor, own.pipeline) for doubling in range(1, 7) if not job.is_megatron
        ]
        for shape in [(own.devices, own.tensor, own.pipeline), *sorted(shapes, key=lambda shape: shape[0])]:
            change = {
                f"placement.{key}.{name}": n for name, n in zip(("devices", "tensor", "pipeline"), shape, strict=True)
            }
            if self._scorer_fits(job.changed(change), key):
                yield job.differing(change)

    def trainer_layouts(self, job: Job) -> dict[int, list[Change]]:
        """By their number of ranks. Those that divide the model least come first."""
        train, rollout, model = job.recipe.train, job.recipe.rollout, job.model.model_config
        answers = rollout.prompts * rollout.samples // train.updates_per_step
        # SFT deals out tokens, so any number of copies will do, if each has a row.
        copies = (
            range(1, min(train.batch_size, MOST_DEVICES) + 1) if job.is_supervised else _divisors(answers, MOST_DEVICES)
        )
        contexts = [each for each in _CONTEXTS if each == 1 or not model.unpackable]
        ways = product(self._cuts(job, model.kv_heads, model.layers), contexts)
        layouts: dict[int, list[Change]] = defaultdict(list)
        for (tensor, pipeline), context in sorted(
            ways, key=lambda way: (math.prod(way[0]) * way[1], way[0][1], way[1])
        ):
            for data in copies if model.heads // tensor % context == 0 else ():
                if (ranks := data * tensor * context * pipeline) <= MOST_DEVICES:
                    expert = math.gcd(model.experts.count, ranks // pipeline) if model.experts else 1
                    values = {"tensor": tensor, "pipeline": pipeline, "context": context, "expert": expert}
                    is_default = train.parallel.data is None and data == expert // math.gcd(expert, tensor * context)
                    values |= {} if is_default else {"data": data}
                    layouts[ranks].append({f"train.parallel.{name}": value for name, value in values.items()})
        return dict(sorted(layouts.items()))

    def nodes_for(self, job: Job) -> Change:
        devices, pool = Devices.of(job.recipe), job.recipe.pool
        return {} if job.on_host else {"pool.nodes": math.ceil((devices.in_use + pool.spare_devices) / self.node)}

    def _cuts(self, job: Job, kv_heads: int, layers: int) -> list[tuple[int, int]]:
        """Tensor and pipeline ranks."""
        return (
            list(product(_divisors(kv_heads, self.node), _divisors(layers, _MOST_STAGES)))
            if job.is_megatron
            else [(1, 1)]
        )

    def _scorer_fits(self, job: Job, key: str) -> bool:
        layout: Parallel = getattr(job.recipe.placement, key).layout
        model = (job.reference if key == "reference" else job.model).model_config
        is_allowed = _passes(require_ranks, job.recipe.train, model, layout)
        return is_allowed and self._hold(lambda: scorer_footprints(job, key))

    def _hold(self, footprints: Callable[[], list[Footprint]]) -> bool:
        try:
            return all(each.peak <= self._room for each in footprints())
        except InputError:  # `train.raw` does not suit the layout
            return False


def larger_pods(job: Job) -> Change:
    if not (load := Plan(job).host_load) or load.share <= 1:
        return {}
    return {"pool.kubernetes.worker_memory_gib": math.ceil(load.needed / GIB / (1 - MARGIN))}


def _passes(check: Callable[..., None], *arguments: object) -> bool:
    try:
        check(*arguments)
    except InputError:
        return False
    return True


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


# JOINED: The settings that save memory without more devices, and the fewest of them that make a job fit.
Goal = Callable[[Job], bool]
Saving = list[Change]
"""One setting's values, from the mildest to the strongest."""

# Below this, a pass is too small to be worth its overhead.
_FEWEST_TOKENS = 256


def generator_savings(job: Job) -> list[Saving]:
    rollout, longest = job.recipe.rollout, longest_response(job.recipe, job.held_out_tokens)
    savings = [
        _halvings("rollout.cache_tokens", rollout.cache_tokens, longest),
        _halvings("rollout.concurrency", rollout.concurrency, rollout.samples),
    ]
    return list(filter(None, savings))


def host_savings(job: Job) -> list[Saving]:
    """Where all roles share one memory, fewer of them at a time need less."""
    taking_turns: Saving = [] if job.colocates or job.is_supervised else [{"placement.colocate": True}]
    savings = [_halvings("rollout.replicas", job.recipe.rollout.replicas, 1), taking_turns]
    return list(filter(None, savings)) if job.on_host else []


def trainer_savings(job: Job) -> list[Saving]:
    """The cheapest comes first."""
    train, longest = job.recipe.train, job.example_tokens
    levels = ["none", "selective", "full"]
    # Megatron's raw settings belong to one level.
    stronger = [] if any("recompute" in name for name in train.raw) else levels[levels.index(train.recompute) + 1 :]
    offloads: Saving = [{"train.offload_optimizer": True}]
    offloads += [] if job.is_megatron else [{"train.offload_weights": True, "train.offload_optimizer": False}]
    savings: list[Saving] = [
        _halvings(
            "train.micro_batch_tokens", train.micro_batch_tokens, max(_FEWEST_TOKENS, longest // train.parallel.context)
        ),
        [{"train.recompute": level} for level in stronger if level == "full" or not job.model.model_config.unpackable],
        [] if job.on_host or train.offload_weights else list(filter(None, map(job.differing, offloads))),
    ]
    return list(filter(None, savings)) if job.trains else []


def strongest(savings: list[Saving]) -> Change:
    return {key: value for saving in savings for key, value in saving[-1].items()}


def fewest_savings(job: Job, savings: list[Saving], goal: Goal, fewer_than: float = math.inf) -> Change | None:
    """Of those that are used, each is as mild as the others allow."""
    for count in range(int(min(len(savings) + 1, fewer_than))):
        for chosen in map(list, combinations(savings, count)):
            if goal(job.changed(strongest(chosen))):
                for place, saving in reversed(list(enumerate(chosen))):
                    for value in saving:
                        chosen[place] = [value]
                        if goal(job.changed(strongest(chosen))):
                            break
                return strongest(chosen)
    return None


def _halvings(key: str, value: int, least: int) -> Saving:
    saving: Saving = []
    while value > least:
        saving.append({key: (value := max(least, value // 2))})
    return saving


# JOINED: A layout for a given number of devices.
# Where the devices are a host's processors, each is a process.
_MOST_PROCESSES = 64


def propose(job: Job, devices: int) -> Change | None:
    """It keeps the batch and the lengths. If it can, it uses every device, and leaves the margin free."""
    most = _MOST_PROCESSES if job.on_host else MOST_DEVICES
    if not 1 <= devices <= most:
        raise InputError(f"`--devices` is {devices}. Give a number from 1 to {most}.")
    require_settings(job.recipe.train)
    require_replay(job.recipe.train, job.model.model_config)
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


# JOINED: The smallest change that makes a job fit: the fewest more devices, and then the fewest keys.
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
