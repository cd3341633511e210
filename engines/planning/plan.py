"""The plan that `reprise plan` shows: which role is on which device, and whether memory and disk suffice."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

from reprise.artifacts.formats.checkpoints import WINDOW_STEPS
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.orchestrator.stopping import VALIDATIONS_IN_A_RUN
from reprise.engines.planning.generator import generator_footprint, static_share
from reprise.engines.planning.job import Job, pod_limit_gib
from reprise.engines.pools.placement import Devices
from reprise.engines.trainers.memory.footprint import GIB, Footprint

TRAINER, GENERATOR = "trainer", "generator"
# How far the estimate may be off. Above 1 minus this a load is near the limit, and above 1 plus this clearly over.
MARGIN = 0.15
# A process that has imported torch and Megatron-core has 0.42 GiB of its own.
PROCESS_BYTES = GIB // 2
# torch rounds each pinned tensor up to a power of two, and many are three quarters of one.
_PINNED = 4 / 3
_SERVICES = ("the job's driver", "Ray", "Prefect", "MLflow")
_WHOLE_HOST = "a host, with all its roles and processes"


@dataclass(frozen=True)
class DeviceGroup:
    """Devices that do the same work: a replica, a pipeline stage, or all ranks of a role without stages."""

    role: str
    title: str
    devices: Sequence[int]
    """Numbered node after node."""
    footprint: Footprint
    """What each of them holds."""


@dataclass(frozen=True)
class Load:
    """What is needed of one memory, and how large that memory is."""

    kind: str
    """A role, `static`, `sync` or `host`."""
    what: str
    needed: int
    room: int | None

    @property
    def share(self) -> float:
        return self.needed / self.room if self.room else 0.0

    def __str__(self) -> str:
        room = f" of {self.room / GIB:.2f} GiB ({self.share:.0%})" if self.room else " GiB"
        return f"{self.what}: {self.needed / GIB:.2f}{room}"


@dataclass(frozen=True)
class Plan:
    job: Job

    def __post_init__(self) -> None:
        self.job.require_layouts()

    @cached_property
    def device_groups(self) -> list[DeviceGroup]:
        return _device_groups(self.job)

    @cached_property
    def devices(self) -> Devices:
        return Devices.of(self.job.recipe)

    @cached_property
    def device_loads(self) -> list[Load]:
        """The largest of each kind, from the largest down."""
        loads = sorted(self._shared_hosts() if self.job.on_host else self._devices(), key=lambda load: load.needed)
        return sorted({load.what: load for load in loads}.values(), key=lambda load: -load.needed)

    @cached_property
    def host_load(self) -> Load | None:
        """The load on the fullest host's own memory, if its devices have theirs."""
        if self.job.on_host or not self.job.trains:
            return None
        needed = max(map(self._host_bytes, self._by_host(self.devices.per_node)))
        limit = pod_limit_gib(self.job.recipe.pool)
        what = "a host's own memory, with all that is offloaded"
        return Load("host", what, needed, limit and limit * GIB) if needed else None

    @property
    def loads(self) -> list[Load]:
        return [*self.device_loads, *filter(None, [self.host_load])]

    @property
    def fullest(self) -> Load:
        return max(self.loads, key=lambda load: load.share)

    @property
    def fits(self) -> bool | None:
        """None if the memory's size is not known."""
        return self.fullest.share <= 1 and (True if self.job.memory else None)

    def _devices(self) -> Iterator[Load]:
        job, share = self.job, static_share(self.job)
        trainers = {
            device: group.footprint for group in self.device_groups if group.role == TRAINER for device in group.devices
        }
        for group in self.device_groups:
            yield Load(group.role, f"a device of the {group.role.replace('_', ' ')}", group.footprint.peak, job.memory)
            if group.role != GENERATOR:
                continue
            if share and job.memory:
                what = f"a replica's weights and caches, within `{job.generator.memory_share_flag}` {share:g}"
                yield Load("static", what, round(sum(group.footprint.held.values())), int(share * job.memory))
            # The trainer gives up all else before a broadcast, and the replica takes its cache back after it.
            for device in trainers.keys() & group.devices if job.sync == "broadcast" else ():
                both = sum(
                    each.held.get("weights", 0) + each.most("sync") for each in (trainers[device], group.footprint)
                )
                yield Load("sync", "a device of both, during a sync", round(both), job.memory)

    def _host_bytes(self, groups: list[DeviceGroup]) -> int:
        """A save takes a copy only if there is room for it."""
        trainers = [group.footprint for group in groups if group.role == TRAINER]
        offloaded = sum(group.footprint.host for group in groups) + _offloaded(trainers) * self.job.colocates
        return round(_PINNED * offloaded)

    def _shared_hosts(self) -> Iterator[Load]:
        job, pool = self.job, self.job.recipe.pool
        for groups in self._by_host(self.devices.per_node * (pool.nodes if pool.is_local else 1)):
            trainers = [group.footprint for group in groups if group.role == TRAINER]
            training = sum(each.peak for each in trainers)
            generating = sum(group.footprint.peak for group in groups if group.role == GENERATOR)
            servers = len({group.title for group in groups if group.role == GENERATOR})  # beside each replica's ranks
            if job.is_supervised:
                # The evaluation's processes start when the trainer's have ended.
                others = len(groups) - len(trainers) + servers
                evaluating = generating + (others + len(_SERVICES)) * PROCESS_BYTES
                yield Load("host", _WHOLE_HOST, round(evaluating), job.memory)
                groups, generating, servers = [group for group in groups if group.role == TRAINER], 0, 0
            # An offloaded trainer's copy is in the same memory.
            busy = max(training, _offloaded(trainers) + generating) if job.colocates else training + generating
            if checkpoints_at_once(job) > 1:  # training goes on during a save
                busy += self._copy_to_save(trainers)
            else:
                resting = _offloaded(trainers) + generating * (not job.colocates)
                busy = max(busy, resting + self._copy_to_save(trainers))
            scoring = sum(group.footprint.peak for group in groups if group.role not in (TRAINER, GENERATOR))
            processes = len(groups) + servers + len(_SERVICES)
            needed = busy + scoring + sum(group.footprint.host for group in groups) + processes * PROCESS_BYTES
            yield Load("host", _WHOLE_HOST, round(needed), job.memory)

    def _by_host(self, devices: int) -> list[list[DeviceGroup]]:
        """For each host, the group of each of its devices."""
        hosts = defaultdict(list)
        for group in self.device_groups:
            for device in group.devices:
                hosts[device // devices].append(group)
        return list(hosts.values())

    def _copy_to_save(self, trainers: Sequence[Footprint]) -> int:
        return self.job.trainer_memory.checkpoint() * len(trainers) // self.job.recipe.train.parallel.ranks


def _device_groups(job: Job) -> list[DeviceGroup]:
    recipe, rollout = job.recipe, job.recipe.rollout
    of_ranks, replicas = Devices.of(recipe).assign(rollout.replicas)
    unused, groups = chain.from_iterable(of_ranks), list[DeviceGroup]()

    def place(role: str, layout: Parallel, stages: list[Footprint]) -> None:
        for number, footprint in enumerate(stages):
            if role in (TRAINER, "old_policy"):
                footprint = _with_last_sync(job, footprint, layout.ranks)
            title = role.replace("_", " ") + f", stage {number}" * (len(stages) > 1)
            groups.append(DeviceGroup(role, title, list(islice(unused, layout.ranks // len(stages))), footprint))

    if job.trains:
        place(TRAINER, recipe.train.parallel, job.trainer_memory.trainer())
        for key in ref_workers_of(job):
            role = "teacher" if key == "reference" and recipe.algorithm.teacher.path else key
            place(role, getattr(recipe.placement, key).layout, ref_worker_footprints(job, key))
    footprints = {n: _with_last_sync(job, generator_footprint(job, n), n) for n in set(map(len, replicas))}
    return groups + [
        DeviceGroup(GENERATOR, f"replica {n}", own, footprints[len(own)]) for n, own in enumerate(replicas)
    ]


def _with_last_sync(job: Job, footprint: Footprint, ranks: int) -> Footprint:
    """To send only what has changed, the ranks of each side share a copy of the last weights in the host's memory."""
    if job.sync != "disk" or job.colocates:
        return footprint
    return replace(footprint, offloaded={**footprint.offloaded, "sync": job.itemsize * job.model.parameters / ranks})


def ref_workers_of(job: Job) -> list[str]:
    """The keys in `placement` of the workers that have devices of their own."""
    return [key for key in ("reference", "old_policy") if getattr(job.recipe.placement, key).devices]


def ref_worker_footprints(job: Job, key: str) -> list[Footprint]:
    model, layout = job.model_of(key), getattr(job.recipe.placement, key).layout
    stages = job.trainer_memory.ref_worker(model, layout)
    sync = job.trainer_memory.receiving() * (key == "old_policy")
    return [Footprint(each.held, [*each.peaks, {"sync": sync}], each.offloaded) for each in stages]


def checkpoints_at_once(job: Job) -> int:
    """The oldest goes only when a new one is whole. The best stays too, and any step that is scored may be it.

    So do the last good one and the next to be judged, which are among the newest two unless saves are frequent.
    """
    train, validation = job.recipe.train, job.recipe.validation
    kept, saves = train.keep_checkpoints, math.ceil(job.steps / train.save_every)
    kept = kept + 2 if train.save_every < WINDOW_STEPS else max(kept, 2)
    if validation.sets:
        scores = math.ceil(job.steps / validation.every) if validation.every else VALIDATIONS_IN_A_RUN
        kept, saves = kept + 1, min(job.steps, saves + scores - 1)  # both count the last step
    return min(kept + 1, saves)


def disk_bytes(job: Job) -> dict[str, int]:
    """What a run writes to the workspace's disk, apart from rollouts and logs."""
    weights = job.itemsize * job.model.parameters
    return {
        "checkpoints": checkpoints_at_once(job) * job.trainer_memory.checkpoint(),
        "export": weights,
        "sync": weights * (job.sync == "disk"),
    }


def _offloaded(trainers: Sequence[Footprint]) -> int:
    return round(sum(size for each in trainers for part, size in each.held.items() if part != "gradients"))
