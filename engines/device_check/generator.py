"""The checks of a generator that shares the trainer's device: weight sync, sampling, and an RL step on the samples."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from reprise.artifacts.formats.doctor import Check
from reprise.artifacts.formats.rollouts import Sample
from reprise.engines.device_check.cases import examples_for, sample_of
from reprise.engines.device_check.trainer import TOLERANCES, verdict
from reprise.engines.inference.base import Generator, GeneratorSettings, Sampling
from reprise.engines.inference.router import Replica
from reprise.engines.orchestrator.batches import score_all, train_step
from reprise.engines.orchestrator.own_rank import OwnRank, held_groups
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.planning.job import Job
from reprise.engines.sync.plan import Lanes
from reprise.engines.system.processes import LOOPBACK
from reprise.engines.trainers.base import Trainer

_REPLICA = "the generator"
_NEW_TOKENS, _SAMPLES = 32, 8


class _RankInAThread(OwnRank):
    """A sync waits for the generator, which the event loop has yet to call."""

    def __init__(self, worker: Any, take_device: Callable[[], None]) -> None:
        super().__init__(worker)
        self._thread = ThreadPoolExecutor(1, initializer=take_device)

    async def _run(self, work: Callable[[], list[Any]]) -> list[Any]:
        return await asyncio.wrap_future(self._thread.submit(work))


async def generator_checks(job: Job, trainer: Trainer, device: str, logs: Path) -> AsyncIterator[Check]:
    ranks: Any = _RankInAThread(trainer, lambda: job.accelerator.take_device(device))
    settings, lanes, said = _settings(job, logs), Lanes(1, [1], colocated=True), list[str]()
    example = examples_for(settings.model)[0]
    folder, probe_ids = logs / "sync" if job.sync == "disk" else None, [*example.token_ids, *example.response_ids]
    sync = WeightSync(ranks, lanes, folder, probe_ids, job.precision, said.append)
    await sync.open(version=0)

    start, server = time.perf_counter(), job.generator.server(settings, LOOPBACK)
    try:
        replica = Replica[Generator](_REPLICA, 1, job.generator.client(server.wait_until_ready(), settings))
        yield verdict("start", True, f"{server.title} was ready after {time.perf_counter() - start:.0f} s")
        lanes.ranks_under[_REPLICA] = [0]
        await sync.started(replica)
        await sync.admit(replica)
        _require_alive(replica)

        samples = await _sample(replica.engine, example.token_ids)
        async with sync.using_trainer():
            before = await _score(ranks, samples)
            await train_step(ranks, held_groups(samples))
            after, probe, start = await _score(ranks, samples), await sync.probe(), time.perf_counter()
            await sync.update_weights(version=1, checks_all=True)
            seconds = time.perf_counter() - start
            await sync.verify(probe)
        _require_alive(replica)

        pairs = zip(chain(*before), chain(*(each.logprobs for each in samples)), strict=True)
        gap = fmean(abs(own - generated) for own, generated in pairs)
        yield verdict("sampling", gap <= TOLERANCES[job.precision], f"{gap:.2g} from the trainer's log-probabilities")
        moves = [(sum(new) - sum(old), each.reward) for old, new, each in zip(before, after, samples, strict=True)]
        right, wrong = (fmean(move for move, reward in moves if reward == wanted) for wanted in (1, 0))
        detail = f"the log-probability of rewarded responses moved by {right:+.2g}, and of the others by {wrong:+.2g}"
        yield verdict("RL step", right > 0 > wrong, detail)
        yield verdict("weight sync", True, f"{seconds:.2g} s by {job.sync}, and {said[0]}")
    finally:
        server.stop()


def _settings(job: Job, logs: Path) -> GeneratorSettings:
    recipe, rollout = job.recipe, job.recipe.rollout
    return GeneratorSettings(
        model=Path(recipe.model.path),
        accelerator=recipe.pool.accelerator,
        precision=job.precision,
        context_tokens=2 * job.example_tokens,
        cache_tokens=rollout.cache_tokens,
        busy_processes=1,
        timeout_seconds=recipe.pool.timeout_seconds,
        log=logs / "generator.log",
        concurrency=rollout.concurrency,
        starts_empty=True,
        releases_memory=True,
        raw=rollout.raw,
        backend=rollout.backend,
    )


def _require_alive(replica: Replica[Generator]) -> None:
    """A sync goes on without a replica that has failed."""
    if replica.is_lost:
        raise replica.failure.result()


async def _sample(generator: Generator, prompt: list[int]) -> list[Sample]:
    sampling = Sampling(_NEW_TOKENS, temperature=1.0, stop_ids=())
    written = await asyncio.gather(*(generator.complete(prompt, sampling, seed) for seed in range(_SAMPLES)))
    return [sample_of(0, number, prompt, each.token_ids, each.logprobs) for number, each in enumerate(written)]


async def _score(ranks: Any, samples: list[Sample]) -> Any:
    return await score_all(ranks, Trainer.score_batch, held_groups(samples), False)
