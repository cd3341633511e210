"""The layouts that a search can choose from, and the tests that it puts them to."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.layouts import require_replicas
from reprise.engines.planning.footprint import GIB, Footprint
from reprise.engines.planning.generator import fewest_ranks, generator_footprint, static_share
from reprise.engines.planning.job import Change, Job
from reprise.engines.planning.plan import MARGIN, Plan
from reprise.engines.planning.roles import scorer_footprints, trainer_footprints
from reprise.engines.rl.placement import Devices
from reprise.engines.trainers.support import require_ranks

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
            if _passes(require_replicas, job.model.outline, rollout):
                yield change

    def scorer_layouts(self, job: Job, key: str) -> Iterator[Change]:
        """Those that fit: the recipe's, and then others from the fewest devices on."""
        own, model = getattr(job.recipe.placement, key), (job.reference if key == "reference" else job.model).outline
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
        train, rollout, model = job.recipe.train, job.recipe.rollout, job.model.outline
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
        model = (job.reference if key == "reference" else job.model).outline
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
