"""Adds up what shares a device, a host or the disk, and holds each sum against the room that there is."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from reprise.artifacts.formats.checkpoints import BYTES_PER_PARAMETER, WINDOW_STEPS
from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.orchestrator.stopping import VALIDATIONS_IN_A_RUN
from reprise.engines.planning import fsdp, megatron
from reprise.engines.planning.footprint import GIB, Footprint
from reprise.engines.planning.fsdp import trained_parameters
from reprise.engines.planning.generator import generator_footprint, receiving, static_share
from reprise.engines.planning.job import Job, pod_limit_gib
from reprise.engines.pools.placement import Devices

# JOINED: Who sits on which device, and what each holds there.
TRAINER, GENERATOR = "trainer", "generator"


@dataclass(frozen=True)
class Team:
    """Devices that do the same work: a replica, a pipeline stage, or all ranks of a role without stages."""

    role: str
    title: str
    devices: Sequence[int]
    """Numbered node after node."""
    footprint: Footprint
    """Of each device. Only a trainer's first has the sync's buffer."""


def teams_of(job: Job) -> list[Team]:
    recipe, rollout = job.recipe, job.recipe.rollout
    groups, replicas = Devices.of(recipe).seats(rollout.replicas)
    unused, teams = chain.from_iterable(groups), list[Team]()

    def seat(role: str, layout: Parallel, stages: list[Footprint]) -> None:
        for number, footprint in enumerate(stages):
            title = role.replace("_", " ") + f", stage {number}" * (len(stages) > 1)
            teams.append(Team(role, title, list(islice(unused, layout.ranks // len(stages))), footprint))

    if job.trains:
        seat(TRAINER, recipe.train.parallel, trainer_footprints(job))
        for key in scorers_of(job):
            role = "teacher" if key == "reference" and recipe.algorithm.teacher.path else key
            seat(role, getattr(recipe.placement, key).layout, scorer_footprints(job, key))
    footprints = {size: generator_footprint(job, size) for size in set(map(len, replicas))}
    return teams + [Team(GENERATOR, f"replica {n}", own, footprints[len(own)]) for n, own in enumerate(replicas)]


def scorers_of(job: Job) -> list[str]:
    """The keys in `placement` of those with devices of their own."""
    return [key for key in ("reference", "old_policy") if getattr(job.recipe.placement, key).devices]


def trainer_footprints(job: Job) -> list[Footprint]:
    return megatron.trainer_footprints(job) if job.is_megatron else fsdp.trainer_footprints(job)


def scorer_footprints(job: Job, key: str) -> list[Footprint]:
    of_backend = megatron.scorer_footprints if job.is_megatron else fsdp.scorer_footprints
    stages = of_backend(
        job, job.reference if key == "reference" else job.model, getattr(job.recipe.placement, key).layout
    )
    sync = receiving(job) * (key == "old_policy")
    return [Footprint(each.held, [*each.moments, {"sync": sync}], each.offloaded) for each in stages]


# JOINED: What a run writes to the workspace's disk, apart from rollouts and logs.
def one_checkpoint(job: Job) -> int:
    """FSDP stores no working copy, and nothing that is frozen."""
    return trained_parameters(job) * BYTES_PER_PARAMETER[job.precision if job.is_megatron else "float32"]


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
    weights = job.width * job.model.parameters
    return {
        "checkpoints": checkpoints_at_once(job) * one_checkpoint(job),
        "export": weights,
        "sync": weights * (job.sync == "disk"),
    }


# JOINED: Adds up what shares a device or a host, and holds each sum against the memory that is there.
# How far the estimate may be off. Above 1 minus this a load is near the limit, and above 1 plus this clearly over.
MARGIN = 0.15
# A process that has imported torch and Megatron-core has 0.42 GiB of its own.
PROCESS_BYTES = GIB // 2
_SERVICES = ("the job's driver", "Ray", "Prefect", "MLflow")
_WHOLE_HOST = "a host, with all its roles and processes"


@dataclass(frozen=True)
class Load:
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
    def teams(self) -> list[Team]:
        return teams_of(self.job)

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
        """Of the fullest host, if its devices have memory of their own."""
        if self.job.on_host or not self.job.trains:
            return None
        needed, limit = (
            max(map(self._on_the_host, self._by_host(self.devices.per_node))),
            pod_limit_gib(self.job.recipe.pool),
        )
        return Load("host", "a host's own memory, during a save", needed, limit and limit * GIB)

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
        trainers = {device: team.footprint for team in self.teams if team.role == TRAINER for device in team.devices}
        for team in self.teams:
            yield Load(team.role, f"a device of the {team.role.replace('_', ' ')}", team.footprint.peak, job.memory)
            if team.role != GENERATOR:
                continue
            if share and job.memory:
                what = f"a replica's weights and caches, within `mem-fraction-static` {share:g}"
                yield Load("static", what, round(sum(team.footprint.held.values())), int(share * job.memory))
            # The trainer gives up all else before a broadcast, and the replica takes its cache back after it.
            for device in trainers.keys() & team.devices if job.sync == "broadcast" else ():
                both = sum(
                    each.held.get("weights", 0) + each.most("sync") for each in (trainers[device], team.footprint)
                )
                yield Load("sync", "a device of both, during a sync", round(both), job.memory)

    def _on_the_host(self, seated: list[Team]) -> int:
        trainers = [team.footprint for team in seated if team.role == TRAINER]
        parked = _parked(trainers) * self.job.colocates
        return sum(team.footprint.host for team in seated) + parked + self._copy_to_save(trainers)

    def _shared_hosts(self) -> Iterator[Load]:
        job, pool = self.job, self.job.recipe.pool
        for seated in self._by_host(self.devices.per_node * (pool.nodes if pool.kind == "local" else 1)):
            trainers = [team.footprint for team in seated if team.role == TRAINER]
            training = sum(each.peak for each in trainers)
            generating = sum(team.footprint.peak for team in seated if team.role == GENERATOR)
            servers = len({team.title for team in seated if team.role == GENERATOR})  # beside each replica's ranks
            if job.is_supervised:
                # The evaluation's processes start when the trainer's have ended.
                others = len(seated) - len(trainers) + servers
                evaluating = generating + (others + len(_SERVICES)) * PROCESS_BYTES
                yield Load("host", _WHOLE_HOST, round(evaluating), job.memory)
                seated, generating, servers = [team for team in seated if team.role == TRAINER], 0, 0
            # A parked trainer's copy is in the same memory.
            busy = max(training, _parked(trainers) + generating) if job.colocates else training + generating
            if checkpoints_at_once(job) > 1:  # training goes on during a save
                busy += self._copy_to_save(trainers)
            else:
                resting = _parked(trainers) + generating * (not job.colocates)
                busy = max(busy, resting + self._copy_to_save(trainers))
            scoring = sum(team.footprint.peak for team in seated if team.role not in (TRAINER, GENERATOR))
            processes = len(seated) + servers + len(_SERVICES)
            needed = busy + scoring + sum(team.footprint.host for team in seated) + processes * PROCESS_BYTES
            yield Load("host", _WHOLE_HOST, round(needed), job.memory)

    def _by_host(self, devices: int) -> list[list[Team]]:
        """A team once for each of its devices there."""
        hosts = defaultdict(list)
        for team in self.teams:
            for device in team.devices:
                hosts[device // devices].append(team)
        return list(hosts.values())

    def _copy_to_save(self, trainers: Sequence[Footprint]) -> int:
        return one_checkpoint(self.job) * len(trainers) // self.job.recipe.train.parallel.ranks


def _parked(trainers: Sequence[Footprint]) -> int:
    return round(sum(size for each in trainers for part, size in each.held.items() if part != "gradients"))
