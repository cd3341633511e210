"""The training loop. Synchronous training is this loop with `rollout.max_staleness: 0`."""

import asyncio
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import Probe
from reprise.artifacts.formats.events import Event, EventLog
from reprise.artifacts.formats.jobs import EvaluateJob, TrainJob
from reprise.artifacts.formats.rollouts import FILTERED, TRAINED, SampleFiles, joined, scored_rows
from reprise.artifacts.report.text import describe_sample
from reprise.engines.orchestrator.alerts import AlertMonitor
from reprise.engines.orchestrator.checkpoints import CheckpointManager
from reprise.engines.orchestrator.metrics import ThroughputMeter, batch_metrics
from reprise.engines.orchestrator.stopping import Stopping
from reprise.engines.orchestrator.validation import check_up, score_starting_model, validation_score
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.rehearsal.fault_injection import die_once
from reprise.engines.rl.methods import Method
from reprise.engines.rollout.producer import NothingToLearnError, Producer, StoppedError
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.system.concurrency import Background
from reprise.engines.trainers.base import Ranks

_STEPS_BETWEEN_SAMPLES = 10


@dataclass
class RlLoop:
    job: TrainJob
    trainer: Ranks
    old_policy: Ranks | None
    sampler: Sampler
    producer: Producer
    sync: WeightSync
    checkpoint_manager: CheckpointManager
    stopping: Stopping
    meter: ThroughputMeter
    events: EventLog
    baseline: EvaluateJob | None
    background: Background
    watch: AlertMonitor

    async def run(self) -> None:
        """The generators hold the weights that the first step trains."""
        stopping, watch = self.stopping, self.watch
        self.background.start(self.producer.run(self.background))
        await self._check_up(stopping.step)
        if stopping.validates:
            await self._validate(stopping.step)
        while not stopping.is_over:
            step, metrics = stopping.step + 1, dict[str, float]()
            try:
                with watch.timing(step):
                    await self._step(step, metrics)
            except NothingToLearnError as error:
                raise EngineError(f"{error}{await self._keep(step - 1)}") from None
            except StoppedError:
                await self._save_now(step - 1)
                self.events.append(Event(kind="stopped", step=step - 1))
                raise
            finally:
                if metrics:  # those of a step that raised an alarm are the ones that a user wants to see
                    self.events.metrics(step, metrics | self.meter.read(metrics.get("operations/trainer", 0)))
            await self._check_up(step)
            if stopping.validates:
                await self._validate(step)
        await self._save_now(stopping.step)  # it may have been resumed from another stage's folder

    async def _step(self, step: int, metrics: dict[str, float]) -> None:
        timed, files, stopping, watch = self.meter.timed, SampleFiles(self.job.output), self.stopping, self.watch
        with timed("wait"):
            batch = await self.producer.take()
        open_draws = self.producer.position.unsettled
        samples, filtered = joined(batch.groups), joined(batch.filtered)
        async with self.sync.turn():
            baseline = self._begin_baseline(step)
            with timed("save"):
                await self.checkpoint_manager.finish(wait=False)
            with timed("train"):
                metrics |= await self._train(step, samples, filtered)
            files.write(TRAINED, step, samples)
            files.write(FILTERED, step, filtered)
            if (step - 1) % _STEPS_BETWEEN_SAMPLES == 0:
                self.events.progress(f"a sample of step {step}: {describe_sample(samples.slice(0, 1).to_pylist()[0])}")
            await die_once(self.job, step, partial(self.checkpoint_manager.finish, wait=True), self.events)
            self._check(step, metrics, joined([samples, filtered]), open_draws)
            stopping.advance()
            self.producer.signal.require_signal(run_is_over=stopping.is_over)
            with timed("save"):
                probe = await self._begin_save(step) if stopping.saves and not stopping.validates else None
            if baseline:
                with timed("baseline"), watch.not_timing(step), stopping.not_counting():
                    await baseline
            with timed("sync"):
                await self.sync.push(version=step, checks_all=stopping.saves)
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
        return metrics | await self.trainer.call("step", batch, old_logprobs, self.stopping.time_share)

    def _check(self, step: int, metrics: dict[str, float], samples: pa.Table, open_draws: list[int]) -> None:
        """Before a save, so that no checkpoint has the update that stopped the run."""
        method = Method.of(self.job.algorithm, self.job.rollout)
        self.watch.check_gap(step, metrics, self.job.train.updates_per_step)
        self.watch.check_rewards(step, samples, open_draws)
        self.watch.check_entropy(step, metrics, not (method.teacher_coefficient or method.user_functions))

    def _begin_baseline(self, step: int) -> "asyncio.Task[None] | None":
        if step > 1 or not self.baseline:
            return None
        scoring = score_starting_model(self.baseline, self.sampler, self.events, self.producer.stopped)
        return self.background.start(scoring)

    async def _check_up(self, version: int) -> None:
        if (checkup := self.job.checkup) and version % checkup.every == 0:
            await check_up(self.job, checkup, version, self.sampler, self.events)
            self.meter.read()  # its time and its tokens are not the next step's

    async def _validate(self, step: int) -> None:
        """The step is saved only now, so that its checkpoint knows its score."""
        score = await validation_score(self.job, step, self.sampler, self.events)
        self.events.progress(self.stopping.note_score(score, f"score {score:.1%}"))
        if step and self.stopping.saves:
            async with self.sync.turn():
                probe = await self._begin_save(step)
                if self.job.placement.colocate:  # the generators gave up their weights for the turn
                    await self.sync.push(version=step)
                await self.sync.prove(probe)
        self.meter.read()

    async def _begin_save(self, step: int) -> Probe:
        probe = await self.sync.probe()
        known = {"has_signal": self.producer.signal.has_signal, "health": self.watch.health}
        history = self.stopping.history.model_copy(update=known)
        await self.checkpoint_manager.begin(step, probe, self.producer.position, history, self.stopping.is_over)
        return probe

    async def _keep(self, step: int) -> str:
        """Prompts can also become too easy, and then what has been learnt is wanted."""
        SampleFiles(self.job.output).write(FILTERED, step + 1, self.producer.filtered)
        self.watch.check_filtered(step + 1, self.producer.filtered)
        await self._save_now(step)
        return f" Step {step} is saved: to export it, retry with `train.steps={step}`." if step else ""

    async def _save_now(self, step: int) -> None:
        if step and not self.checkpoint_manager.has_begun(step):
            async with self.sync.turn():
                await self._begin_save(step)
        await self.checkpoint_manager.finish(wait=True)
