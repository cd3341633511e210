"""The RL loop: wait for rollouts, train, save, update the generators' weights, evaluate.

Generation runs beside this loop, in the `Producer`, up to `rollout.max_staleness` steps ahead. Synchronous
(on-policy) training is the same loop with `rollout.max_staleness: 0`. No stale sample is ever dropped: see
rollout/buffer.py for why. rollout/__init__.py follows one sample from its row to its gradient.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.checkpoints import Probe
from reprise.artifacts.formats.jobs import EvaluateJob
from reprise.artifacts.formats.rollouts import FILTERED, TRAINED
from reprise.engines.evaluation.score_range import out_of_range
from reprise.engines.orchestrator.batches import train_step
from reprise.engines.orchestrator.loop import Loop
from reprise.engines.orchestrator.metrics import ThroughputMeter, batch_metrics, selection_metrics
from reprise.engines.orchestrator.ranks import Ranks
from reprise.engines.orchestrator.validation import evaluate_held_out, score_starting_model, validation_score
from reprise.engines.orchestrator.weight_sync import WeightSync
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.groups import Group, responses_of
from reprise.engines.rollout.producer import Batch, NothingToLearnError, Producer, StoppedError
from reprise.engines.trainers.base import RefWorker

_STEPS_BETWEEN_SAMPLES = 10


@dataclass
class RlLoop(Loop):
    dispatcher: Dispatcher
    producer: Producer
    sync: WeightSync
    meter: ThroughputMeter
    write_samples: Callable[[str, int, Sequence[Group]], Awaitable[None]]
    """Stores groups in the stage's folder, by their kind and step."""
    old_policy: Ranks[RefWorker] | None
    baseline: EvaluateJob | None
    """The starting model's evaluation, if the generators are to do it during the first step."""

    async def run(self) -> None:
        """The generators must already hold the trainer's weights."""
        self.background.start(self.producer.run(self.background))
        await self._evaluate()
        while not self.stopping.is_over:
            step, metrics = self.stopping.step + 1, dict[str, float]()
            try:
                with self.alerts.timing(step):
                    await self._step(step, metrics)
            except NothingToLearnError as error:
                raise await self._give_up(error) from None
            except StoppedError:
                await self._save_and_stop()
            finally:
                if metrics:  # also those of a step that raised an alarm, which are the ones that a user wants to see
                    metrics |= self.meter.read(metrics.get("operations/trainer", 0))
                    self.events.metrics(step, metrics | self.dispatcher.take_usage())
            await self._evaluate()
        await self._save_and_wait()

    async def _step(self, step: int, metrics: dict[str, float]) -> None:
        timed, stopping = self.meter.timed, self.stopping
        with timed("wait"):
            batch = await self.producer.next_batch()
        if step == 1 and (reason := out_of_range([each.credit for each in batch.responses])):
            raise EngineError(f"Training has not begun, since {reason}")
        async with self.sync.using_trainer():
            baseline = self._begin_baseline(step)
            with timed("save"):
                await self.checkpoints.finish(wait=False)
            recording = asyncio.create_task(self._record(step, batch))
            try:
                with timed("train"):
                    metrics |= await self._train(step, batch)
            finally:
                await recording  # even after a failure, so that no half of a file is left
            self._check_alarms(step, batch, metrics)  # before a save, so that no checkpoint has a ruinous update
            stopping.advance()
            self.producer.signal.require_signal(run_is_over=stopping.is_over)
            with timed("save"):
                probe = await self._begin_save() if stopping.saves and not stopping.validates else None
            if baseline:
                with timed("baseline"), self.alerts.not_timing(step), stopping.not_counting():
                    await baseline
            with timed("sync"):
                await self.sync.update_weights(version=step, checks_all=stopping.saves)
            self.producer.advance(version=step)
            if probe:
                with timed("save"):
                    await self.sync.verify(probe)

    async def _train(self, step: int, batch: Batch) -> dict[str, float]:
        metrics = batch_metrics(responses_of(batch.groups), responses_of(batch.filtered), step)
        if self.producer.selector:
            metrics |= selection_metrics(batch, self.job.rollout.samples)
        # The buffer rules out stale samples, so one that is here is a fault, and is not quietly dropped.
        if metrics["max_staleness"] > self.job.rollout.staleness_under(self.job.train):
            raise EngineError(f"A generator gave step {step} tokens that are {metrics['max_staleness']} steps old.")
        return metrics | await train_step(self.trainer, batch.groups, self.old_policy, self.stopping.time_share)

    async def _record(self, step: int, batch: Batch) -> None:
        await self.write_samples(TRAINED, step, batch.groups)
        await self.write_samples(FILTERED, step, batch.filtered)
        if (step - 1) % _STEPS_BETWEEN_SAMPLES == 0:
            self.events.progress(f"a sample of step {step}: {batch.groups[0].example}")

    def _check_alarms(self, step: int, batch: Batch, metrics: dict[str, float]) -> None:
        self.alerts.check_gap(step, metrics, self.job.train.updates_per_step)
        self.alerts.check_rewards(step, batch.fair_responses, batch.pending)
        self.alerts.check_entropy(step, metrics, self.producer.method.learns_from_rewards_alone)

    def _begin_baseline(self, step: int) -> "asyncio.Task[None] | None":
        if step > 1 or not self.baseline:
            return None
        scoring = score_starting_model(self.baseline, self.dispatcher, self.events, self.producer.stopped)
        return self.background.start(scoring)

    async def _evaluate(self) -> None:
        """Runs the evaluation (`eval.every`) and the validation that are due after the last step."""
        step = self.stopping.step
        if (periodic := self.job.periodic_eval) and step % periodic.every == 0:
            await evaluate_held_out(self.job, periodic, step, self.dispatcher, self.events)
            self.meter.read()  # its time and its tokens are not the next step's
        if self.stopping.validates:
            await self._validate(step)
            self.meter.read()

    async def _validate(self, step: int) -> None:
        """A step that is validated is saved only here, so that its checkpoint knows its score."""
        score = await validation_score(self.job, step, self.dispatcher, self.events)
        self.events.progress(self.stopping.note_score(score, f"score {score:.1%}"))
        if step and self.stopping.saves:
            async with self.sync.using_trainer():
                probe = await self._begin_save()
                if self.job.placement.colocate:  # the generators have given up their weights to make room
                    await self.sync.update_weights(version=step)
                await self.sync.verify(probe)

    async def _save(self) -> None:
        async with self.sync.using_trainer():
            await self._begin_save()

    async def _begin_save(self) -> Probe:
        probe, producer = await self.sync.probe(), self.producer
        rates = producer.selector.rates if producer.selector else None
        await self._begin_checkpoint(probe, producer.position, rates, has_signal=producer.signal.has_signal)
        return probe

    async def _give_up(self, error: NothingToLearnError) -> EngineError:
        """Saves the last step first: the prompts may have become too easy, and then what was learnt is wanted."""
        step = self.stopping.step
        await self.write_samples(FILTERED, step + 1, filtered := self.producer.filtered)
        self.alerts.check_filtered(step + 1, responses_of(filtered))
        await self._save_and_wait()
        saved = f" Step {step} is saved: to export it, retry with `train.steps={step}`." if step else ""
        return EngineError(f"{error}{saved}")
