"""The evaluate job: serves the export with the generators, and stores its responses and those of the starting model."""

from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from reprise.artifacts.formats.jobs import Attempt, EvaluateJob
from reprise.artifacts.formats.outputs import Output
from reprise.engines.evaluation.evaluator import Evaluator
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import Generator, GeneratorSettings, RemoteGenerator
from reprise.engines.inference.replica_manager import FIRST_REPLICA, Replacements, ReplicaHooks, ReplicaManager
from reprise.engines.inference.router import Replica, ReplicaLostError
from reprise.engines.jobs.actors import reserved
from reprise.engines.jobs.entry import run_job
from reprise.engines.jobs.replicas import running_generator
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.worker import WorkerSettings
from reprise.engines.system.concurrency import Background, together


class _WeightLoader(ReplicaHooks):
    """Every replica starts with the export, also one that replaces another while the starting model is scored."""

    def __init__(self, export: Path) -> None:
        self.wanted = self._export = export
        self._loaded: dict[str, Path] = {}

    async def admit(self, replica: Replica[Generator]) -> None:
        with suppress(ReplicaLostError):
            while self._loaded.get(replica.name, self._export) != (weights := self.wanted):
                await replica.call(lambda generator: generator.load(weights, version=0))
                self._loaded[replica.name] = weights


async def _evaluate(job: EvaluateJob, attempt: Attempt) -> Output:
    rollout, events, background = job.rollout, attempt.events, Background()

    def launch(slot: int, name: str) -> AbstractAsyncContextManager[RemoteGenerator]:
        settings = GeneratorSettings(
            model=job.export,
            accelerator=job.pool.accelerator,
            precision=job.precision,
            context_tokens=job.context_tokens,
            cache_tokens=rollout.cache_tokens,
            busy_processes=rollout.devices(rollout.replicas),
            timeout_seconds=job.pool.timeout_seconds,
            log=attempt.folder / f"{name}.log",
            tensor=rollout.size_of(slot),
            concurrency=rollout.concurrency,
            raw=rollout.raw,
            backend=rollout.backend,
        )
        worker = WorkerSettings(job, job.export, checks_services=name == FIRST_REPLICA)
        return running_generator(settings, slots[slot], worker)

    hooks, silent_seconds = _WeightLoader(job.export), job.recovery.generator_seconds(job.pool.timeout_seconds)
    replacements = Replacements(silent_seconds, job.recovery.generator_restarts)
    replica_manager = ReplicaManager(launch, hooks, rollout, replacements, background, events)

    async def serve(weights: Path) -> None:
        hooks.wanted = weights
        await together(map(hooks.admit, list(replica_manager.router.open)))

    async def score() -> Output:
        replica_manager.scale(rollout.replicas)
        await replica_manager.wait_for_all()
        dispatcher = Dispatcher(replica_manager.router, job, events)
        with dispatcher.logging_usage():
            await Evaluator(job, dispatcher, events, serve).run()
        return Output()

    events.progress(f"starting {GENERATORS[rollout.backend].server.title}")
    with reserved(job.pool, rollout.sizes(rollout.replicas)) as slots:
        return await background.run(score())


if __name__ == "__main__":
    run_job(EvaluateJob, _evaluate)
