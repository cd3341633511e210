"""Adds up what shares a device or a host, and holds each sum against the memory that is there."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from reprise.engines.planning.footprint import GIB, Footprint
from reprise.engines.planning.generator import static_share
from reprise.engines.planning.job import Job, pod_limit_gib
from reprise.engines.planning.roles import GENERATOR, TRAINER, Team, teams_of
from reprise.engines.planning.storage import checkpoints_at_once, one_checkpoint
from reprise.engines.rl.placement import Devices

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
