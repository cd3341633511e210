"""Places the roles of a train job on the pool: the trainer, the reference, the old policy and the generators."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.accelerators import find_accelerator, worker_environment
from reprise.engines.inference.base import GeneratorSettings, RemoteGenerator
from reprise.engines.inference.replica_manager import FIRST_REPLICA
from reprise.engines.jobs.actors import RayRanks, Role, on_devices, reserved
from reprise.engines.jobs.replicas import running_generator
from reprise.engines.pools.placement import Devices, first_fit
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.worker import WorkerSettings
from reprise.engines.sync.plan import Lanes
from reprise.engines.system.concurrency import together
from reprise.engines.trainers.backends import TRAINERS
from reprise.engines.trainers.base import RefWorker, Trainer, TrainerSettings


class Roles:
    def __init__(
        self, job: TrainJob, precision: Precision, logs: Path, devices: Devices, options: list[dict[str, Any]]
    ) -> None:
        self._job = job
        self.precision = precision
        self._logs = logs
        self._devices = devices
        unused, reference, old_policy = iter(options), job.placement.reference, job.placement.old_policy
        self.trainer: RayRanks[Trainer] = self._ranks("trainer", job.train.parallel, unused)
        self.reference: RayRanks[RefWorker] | None = None
        self.old_policy: RayRanks[RefWorker] | None = None
        if reference.devices:
            self.reference = self._ranks("reference", reference.layout, unused)
        if old_policy.devices:
            self.old_policy = self._ranks("old policy", old_policy.layout, unused)
        self.lanes = Lanes(self.trainer.size, job.rollout.tensor, job.rollout.replicas, job.placement.colocate)
        self._groups: list[RayRanks[Any]] = [each for each in (self.trainer, self.reference, self.old_policy) if each]
        self._slots = dict(enumerate(unused))

    @classmethod
    @contextmanager
    def placed(cls, job: TrainJob, precision: Precision, logs: Path) -> Iterator["Roles"]:
        """Reserves the devices. All the roles' processes end with the block."""
        devices = Devices.of(job)
        with reserved(job.pool, devices.replicas, devices.tensor_groups) as options:
            yield cls(job, precision, logs, devices, options)

    async def start_ranks(self) -> None:
        await together(each.start() for each in self._groups)

    async def deaths(self) -> list[str]:
        found = await together(each.dead_ranks() for each in self._groups)
        return [
            f"rank {rank} of the {each.role}" for each, ranks in zip(self._groups, found, strict=True) for rank in ranks
        ]

    def launch(self, slot: int, name: str) -> AbstractAsyncContextManager[RemoteGenerator]:
        """Runs the generator of a replica's slot: on its own devices or, if colocated, on the trainer's."""
        job, rollout = self._job, self._job.rollout
        settings = GeneratorSettings(
            model=job.model.folder,
            accelerator=job.pool.accelerator,
            precision=self.precision,
            context_tokens=job.context_tokens,
            cache_tokens=rollout.cache_tokens,
            busy_processes=self._devices.busy_beside(rollout.devices(rollout.replicas)),
            timeout_seconds=job.pool.timeout_seconds,
            log=self._logs / f"{name}.log",
            tensor=rollout.size_of(slot),
            concurrency=max(rollout.concurrency, rollout.samples),
            starts_empty=True,
            releases_memory=job.placement.colocate,
            shares_cores=self._devices.shares_cores,
            records_experts=job.train.replay_experts,
            raw=rollout.raw,
            backend=rollout.backend,
        )
        worker = WorkerSettings(job, job.model.folder, checks_services=name == FIRST_REPLICA)
        if job.placement.colocate:
            ranks = self.lanes.ranks_under[name] = self._ranks_under(slot)
            return running_generator(settings, [self.trainer.places[rank] for rank in ranks], worker)
        return running_generator(settings, self._slots.get(slot) or on_devices(job.pool, settings.tensor), worker)

    def _ranks_under(self, slot: int) -> Sequence[int]:
        nodes: dict[str, list[int]] = {}
        for rank, place in enumerate(self.trainer.places):
            nodes.setdefault(place.node, []).append(rank)
        if ranks := first_fit(self._job.rollout.sizes(slot + 1), nodes.values())[slot]:
            return ranks
        raise EngineError("No node has enough of the trainer's devices left. Lower `rollout.tensor` or `pool.nodes`.")

    def _ranks(self, role: Role, layout: Parallel, unused: Iterator[dict[str, Any]]) -> RayRanks[Any]:
        job = self._job
        settings = TrainerSettings(
            model=job.model.folder,
            accelerator=job.pool.accelerator,
            precision=self.precision,
            train=job.train if role == "trainer" else TRAINERS[job.train.backend].with_layout(job.train, layout),
            method=Method.of(job.algorithm, job.rollout),
            temperature=1.0 if job.algorithm.is_supervised else job.rollout.temperature,
            seed=job.seed,
            timeout_seconds=job.pool.timeout_seconds,
            sync_timeout_seconds=job.recovery.generator_seconds(job.pool.timeout_seconds),
            colocated=job.placement.colocate and not job.algorithm.is_supervised,
            holds_reference=not job.placement.reference.devices,
            teacher=job.teacher,
        )
        devices, accelerator = self._devices, find_accelerator(job.pool.accelerator)
        variables = worker_environment(accelerator, devices.busy_beside(devices.ranks), devices.shares_cores)
        variables |= accelerator.trainer_environment(settings.colocated and job.rollout.sync == "broadcast")
        settings = settings.of_reference() if role == "reference" else settings
        return RayRanks(role, settings, list(islice(unused, layout.ranks)), variables)
