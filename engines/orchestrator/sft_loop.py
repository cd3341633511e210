"""The loop of supervised fine-tuning. It needs the trainer alone."""

import asyncio
import time

from reprise.artifacts.data.tokens.prompts import Prompt, read_prompts
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.formats.checkpoints import Checkpoint, DataPosition, Probe
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt, TrainJob
from reprise.artifacts.report.text import describe_example
from reprise.engines.models.probes import probe_tokens
from reprise.engines.orchestrator.alerts import AlertMonitor
from reprise.engines.orchestrator.checkpoints import CheckpointManager
from reprise.engines.orchestrator.stopping import Stopping
from reprise.engines.rehearsal.fault_injection import die_once
from reprise.engines.rollout.producer import StoppedError
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.trainers.base import Ranks
from reprise.engines.trainers.micro_batches import loss_tokens

_VALIDATION_ROWS_AT_ONCE = 512


class SftLoop:
    def __init__(
        self,
        job: TrainJob,
        attempt: Attempt,
        trainer: Ranks,
        checkpoint_manager: CheckpointManager,
        stopping: Stopping,
        watch: AlertMonitor,
    ) -> None:
        self._job = job
        self._attempt = attempt
        self._events = attempt.events
        self._trainer = trainer
        self._checkpoint_manager = checkpoint_manager
        self._stopping = stopping
        self._watch = watch
        self._examples = read_prompts(job.prompts)
        self._order = PromptOrder(len(self._examples), job.seed, job.parts)

    async def run(self, resumed: Checkpoint | None) -> None:
        stopping, watch = self._stopping, self._watch
        batch = self._batch(stopping.step + 1)
        if not resumed:
            self._show(batch[0])
        if stopping.validates:
            await self._validate()
        while not stopping.is_over:
            await self._stop_if_told()
            with watch.timing(stopping.step + 1):
                batch = await self._step(batch)
            await die_once(self._job, stopping.step, lambda: self._checkpoint_manager.finish(wait=True), self._events)
            if stopping.validates:
                await self._validate()
            if stopping.saves:
                await self._save()
        if not self._checkpoint_manager.has_begun(stopping.step):  # it was resumed from another stage's folder
            await self._save()
        await self._checkpoint_manager.finish(wait=True)

    def _batch(self, step: int) -> list[Prompt]:
        size = self._job.train.batch_size
        return [self._examples[self._order.row_of(draw)] for draw in range((step - 1) * size, step * size)]

    async def _step(self, batch: list[Prompt]) -> list[Prompt]:
        """Gives the next batch, which is read meanwhile."""
        step, start = self._stopping.step + 1, time.monotonic()
        await self._checkpoint_manager.finish(wait=False)
        following = asyncio.create_task(asyncio.to_thread(self._batch, step + 1))
        metrics = await self._trainer.call("fine_tune", batch, self._stopping.time_share)
        seconds, tokens = time.monotonic() - start, sum(len(each.token_ids) + len(each.response_ids) for each in batch)
        self._stopping.advance()
        progress = {"epoch": step * len(batch) / len(self._examples), "seconds/step": seconds}
        self._events.metrics(step, {**metrics, **progress, "tokens_per_second": tokens / seconds})
        self._watch.check_loss(step, metrics)
        return await following

    async def _validate(self) -> None:
        assert self._job.validation
        total, tokens = 0.0, 0
        for rows in map(read_prompts, self._job.validation.sets.values()):
            for first in range(0, len(rows), _VALIDATION_ROWS_AT_ONCE):
                examples = rows[first : first + _VALIDATION_ROWS_AT_ONCE]
                total += await self._trainer.call("summed_loss", examples)
                tokens += loss_tokens(examples)
        self._events.metrics(self._stopping.step, {"validation/loss": total / tokens})
        self._events.progress(self._stopping.note_score(-total / tokens, f"loss {total / tokens:.4f}"))

    async def _save(self) -> None:
        step, token_ids = self._stopping.step, probe_tokens([self._examples.longest()])
        probe = Probe(token_ids=token_ids, logprobs=await self._trainer.call("logprobs", token_ids))
        position = DataPosition(drawn=step * self._job.train.batch_size)
        history = self._stopping.history.model_copy(update={"health": self._watch.health})
        await self._checkpoint_manager.begin(step, probe, position, history, self._stopping.is_over)

    async def _stop_if_told(self) -> None:
        if not self._attempt.is_told_to_stop():
            return
        if (step := self._stopping.step) and not self._checkpoint_manager.has_begun(step):
            await self._save()
        await self._checkpoint_manager.finish(wait=True)
        self._events.append(Event(kind="stopped", step=step))
        raise StoppedError("Training was told to stop.")

    def _show(self, example: Prompt) -> None:
        learnt = [token for token, counts in zip(example.response_ids, example.loss_mask, strict=True) if counts]
        self._events.progress(describe_example(example.text, Tokenizer(self._job.model.folder).decode(learnt)))
