"""The training loop. Synchronous training is this loop with `rollout.max_staleness: 0`."""

import asyncio
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from reprise.artifacts.checkpoints import Probe
from reprise.artifacts.errors import EngineError
from reprise.artifacts.events import Event, EventLog
from reprise.artifacts.jobs import EvaluateJob, TrainJob
from reprise.artifacts.rollouts import FILTERED, TRAINED, SampleFiles, joined, scored_rows
from reprise.engines.concurrency import Background
from reprise.engines.evaluation.checkups import check_up
from reprise.engines.evaluation.early_baseline import score_starting_model
from reprise.engines.rl.alarms import Watch
from reprise.engines.rl.drill import die_once
from reprise.engines.rl.metrics import Meter, batch_metrics
from reprise.engines.rl.producer import NothingToLearnError, Producer, StoppedError
from reprise.engines.rl.sampler import Sampler
from reprise.engines.rl.saving import Saver
from reprise.engines.rl.weight_sync import WeightSync
from reprise.engines.trainers.base import Ranks


@dataclass
class Loop:
    job: TrainJob
    trainer: Ranks
    old_policy: Ranks | None
    sampler: Sampler
    producer: Producer
    sync: WeightSync
    saver: Saver
    meter: Meter
    events: EventLog
    baseline: EvaluateJob | None
    background: Background

    async def run(self, steps: range) -> None:
        """The generators hold the weights that the first step trains."""
        watch = Watch(self.job.alarms, self.events, self.background)
        self.background.start(self.producer.run(self.background))
        await self._check_up(steps.start - 1)
        for step in steps:
            metrics: dict[str, float] = {}
            try:
                with watch.timing(step):
                    await self._step(step, metrics, watch)
            except NothingToLearnError as error:
                raise EngineError(f"{error}{await self._keep(step - 1, steps)}") from None
            except StoppedError:
                await self._save_now(step - 1, steps)
                self.events.append(Event(kind="stopped", step=step - 1))
                raise
            finally:
                if metrics:  # those of a step that raised an alarm are the ones that a user wants to see
                    self.events.metrics(step, metrics | self.meter.read(metrics.get("operations/trainer", 0)))
            await self._check_up(step)
        if not steps and not self.saver.has(self.job.train.steps):  # it was resumed from another stage's folder
            async with self.sync.turn():
                await self._begin_save(self.job.train.steps)
        await self.saver.finish(wait=True)

    async def _step(self, step: int, metrics: dict[str, float], watch: Watch) -> None:
        timed, files, train = self.meter.timed, SampleFiles(self.job.output), self.job.train
        with timed("wait"):
            batch = await self.producer.take()
        samples, filtered = joined(batch.groups), joined(batch.filtered)
        async with self.sync.turn():
            baseline = self._begin_baseline(step)
            with timed("save"):
                await self.saver.finish(wait=False)
            with timed("train"):
                metrics |= await self._train(step, samples, filtered)
            files.write(TRAINED, step, samples)
            files.write(FILTERED, step, filtered)
            await die_once(self.job, step, partial(self.saver.finish, wait=True), self.events)
            watch.check(step, metrics)  # before a save, so that no checkpoint has the update that stopped the run
            with timed("save"):
                probe = await self._begin_save(step) if step % train.save_every == 0 or step == train.steps else None
            if baseline:
                with timed("baseline"), watch.not_timing(step):
                    await baseline
            with timed("sync"):
                await self.sync.push(version=step)
            self.producer.advance(version=step)
            if probe:
                with timed("save"):
                    await self.sync.prove(probe)

    async def _train(self, step: int, samples: pa.Table, filtered: pa.Table) -> dict[str, float]:
        metrics = batch_metrics(samples, filtered, step)
        if metrics["max_staleness"] > self.job.rollout.max_staleness:
            raise EngineError(f"A generator gave step {step} tokens that are {metrics['max_staleness']} steps old.")
        batch = scored_rows(samples)
        old_logprobs = self.old_policy.promise("score", batch, True) if self.old_policy else None
        return metrics | await self.trainer.call("step", batch, old_logprobs)

    def _begin_baseline(self, step: int) -> "asyncio.Task[None] | None":
        if step > 1 or not self.baseline:
            return None
        scoring = score_starting_model(self.baseline, self.sampler, self.events, self.producer.stopped)
        return self.background.start(scoring)

    async def _check_up(self, version: int) -> None:
        if (checkup := self.job.checkup) and version % checkup.every == 0:
            await check_up(self.job, checkup, version, self.sampler, self.events)
            self.meter.read()  # its time and its tokens are not the next step's

    async def _begin_save(self, step: int) -> Probe:
        probe = await self.sync.probe()
        await self.saver.begin(step, probe, self.producer.position)
        return probe

    async def _keep(self, step: int, steps: range) -> str:
        """Prompts can also become too easy, and then what has been learnt is wanted."""
        SampleFiles(self.job.output).write(FILTERED, step + 1, self.producer.filtered)
        await self._save_now(step, steps)
        return f" Step {step} is saved: to export it, retry with `train.steps={step}`." if step else ""

    async def _save_now(self, step: int, steps: range) -> None:
        if step in steps and step % self.job.train.save_every:
            async with self.sync.turn():
                await self._begin_save(step)
        await self.saver.finish(wait=True)
