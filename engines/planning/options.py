"""What a search can choose from: parallel layouts, and the settings that save memory without more devices."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations, product

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.layouts import require_replicas
from reprise.engines.planning.generator import fewest_ranks, generator_footprint, static_share
from reprise.engines.planning.job import Change, Job
from reprise.engines.planning.plan import MARGIN, Plan, ref_worker_footprints
from reprise.engines.pools.placement import Devices
from reprise.engines.trainers.memory.footprint import GIB, Footprint

# A search goes no further, though a recipe may.
MOST_DEVICES = 1024
_MOST_STAGES = 16
_CONTEXTS = (1, 2, 4, 8)
Goal = Callable[[Job], bool]
Saving = list[Change]
"""The values of one setting that save memory, from the mildest to the strongest."""

# Below this, a pass is too small to be worth its overhead.
_FEWEST_TOKENS = 256


class SearchSpace:
    """The layouts that a search can choose from, and the tests that it puts them to."""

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
        return not job.trains or self._hold(job.trainer_memory.trainer)

    def replica_fits(self, job: Job) -> bool:
        footprint, share = generator_footprint(job, min(job.recipe.rollout.tensor)), static_share(job) or 1
        return footprint.peak <= self._room and sum(footprint.held.values()) <= share * self._room

    def replica_sizes(self, job: Job) -> Iterator[Change]:
        for size in range(step := fewest_ranks(job), self.node + 1, step):
            rollout = job.changed(change := {"rollout.tensor": (size,)}).recipe.rollout
            if _is_accepted(require_replicas, job.model.config, rollout):
                yield change

    def ref_worker_layouts(self, job: Job, key: str) -> Iterator[Change]:
        """Those that fit: the recipe's, and then others from the fewest devices on."""
        own = getattr(job.recipe.placement, key)
        cuts = sorted(self._cuts(job, job.model_of(key).config), key=math.prod)
        shapes = [(max(own.devices - own.devices % (t * p), t * p), t, p) for t, p in cuts]
        if not job.trainer.has_model_parallelism:  # it then shards the weights over all its ranks
            shapes += [(own.devices << doubling, own.tensor, own.pipeline) for doubling in range(1, 7)]
        for shape in [(own.devices, own.tensor, own.pipeline), *sorted(shapes, key=lambda shape: shape[0])]:
            change = {
                f"placement.{key}.{name}": n for name, n in zip(("devices", "tensor", "pipeline"), shape, strict=True)
            }
            if self._ref_worker_fits(job.changed(change), key):
                yield job.differing(change)

    def trainer_layouts(self, job: Job) -> dict[int, list[Change]]:
        """By their number of ranks. Those that divide the model least come first."""
        train, rollout, model = job.recipe.train, job.recipe.rollout, job.model.config
        responses = rollout.prompts * rollout.samples // train.updates_per_step
        # SFT deals out tokens, so any number of copies will do, if each has a row.
        copies = (
            range(1, min(train.batch_size, MOST_DEVICES) + 1)
            if job.is_supervised
            else _divisors(responses, MOST_DEVICES)
        )
        contexts = [each for each in _CONTEXTS if each == 1 or not model.unpackable]
        ways = product(self._cuts(job, model), contexts)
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

    def _cuts(self, job: Job, model: ModelConfig) -> list[tuple[int, int]]:
        """The possible pairs of tensor and pipeline ranks."""
        if not job.trainer.has_model_parallelism:
            return [(1, 1)]
        return list(product(_divisors(model.kv_heads, self.node), _divisors(model.layers, _MOST_STAGES)))

    def _ref_worker_fits(self, job: Job, key: str) -> bool:
        layout: Parallel = getattr(job.recipe.placement, key).layout
        is_allowed = _is_accepted(job.trainer.require_layout, job.recipe.train, job.model_of(key).config, layout)
        return is_allowed and self._hold(lambda: ref_worker_footprints(job, key))

    def _hold(self, footprints: Callable[[], list[Footprint]]) -> bool:
        try:
            return all(each.peak <= self._room for each in footprints())
        except InputError:  # `train.raw` does not suit the layout
            return False


def larger_pods(job: Job) -> Change:
    if not (load := Plan(job).host_load) or load.share <= 1:
        return {}
    return {"pool.kubernetes.worker_memory_gib": math.ceil(load.needed / GIB / (1 - MARGIN))}


def _is_accepted(check: Callable[..., None], *arguments: object) -> bool:
    try:
        check(*arguments)
    except InputError:
        return False
    return True


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


def generator_savings(job: Job) -> list[Saving]:
    rollout = job.recipe.rollout
    savings = [
        _halvings("rollout.cache_tokens", job.cache_tokens or 0, job.longest_response),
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
    if "offload_weights" in job.trainer.own_keys:
        offloads.append({"train.offload_weights": True, "train.offload_optimizer": False})
    savings: list[Saving] = [
        _halvings(
            "train.micro_batch_tokens", train.micro_batch_tokens, max(_FEWEST_TOKENS, longest // train.parallel.context)
        ),
        [{"train.recompute": level} for level in stronger if level == "full" or not job.model.config.unpackable],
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
