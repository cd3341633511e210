"""The loop of supervised fine-tuning (SFT): train, validate, save. It needs the trainer alone, and no generator."""

import asyncio
import time

from reprise.artifacts.data.tokens.prompts import Prompt, read_prompts
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.formats.checkpoints import DataPosition, Probe
from reprise.artifacts.report.text import describe_example
from reprise.engines.models.probes import probe_tokens
from reprise.engines.orchestrator.batches import fine_tune, summed_loss
from reprise.engines.orchestrator.loop import Loop
from reprise.engines.rollout.prompt_order import PromptOrder
from reprise.engines.trainers.base import Trainer
from reprise.engines.trainers.micro_batches import loss_tokens

_VALIDATION_ROWS_AT_ONCE = 512


class SftLoop(Loop):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._examples = read_prompts(self.job.prompts)
        self._order = PromptOrder(len(self._examples), self.job.seed, self.job.parts)

    async def run(self) -> None:
        stopping = self.stopping
        batch = self._batch(stopping.step + 1)
        if not stopping.step:
            self._show(batch[0])
        if stopping.validates:
            await self._validate()
        while not stopping.is_over:
            if self.attempt.is_told_to_stop():
                await self._save_and_stop()
            with self.alerts.timing(stopping.step + 1):
                batch = await self._step(batch)
            if stopping.validates:
                await self._validate()
            if stopping.saves:
                await self._save()
        await self._save_and_wait()

    def _batch(self, step: int) -> list[Prompt]:
        size = self.job.train.batch_size
        return [self._examples[self._order.row_of(index)] for index in range((step - 1) * size, step * size)]

    async def _step(self, batch: list[Prompt]) -> list[Prompt]:
        """Trains on the batch, and gives the next one, which it reads meanwhile."""
        step, start = self.stopping.step + 1, time.monotonic()
        await self.checkpoints.finish(wait=False)
        following = asyncio.create_task(asyncio.to_thread(self._batch, step + 1))
        metrics = await fine_tune(self.trainer, batch, self.stopping.time_share)
        seconds, tokens = time.monotonic() - start, sum(len(each.token_ids) + len(each.response_ids) for each in batch)
        self.stopping.advance()
        progress = {"epoch": step * len(batch) / len(self._examples), "seconds/step": seconds}
        self.events.metrics(step, {**metrics, **progress, "tokens_per_second": tokens / seconds})
        self.alerts.check_loss(step, metrics)
        return await following

    async def _validate(self) -> None:
        assert self.job.validation
        total, tokens = 0.0, 0
        for rows in map(read_prompts, self.job.validation.sets.values()):
            for first in range(0, len(rows), _VALIDATION_ROWS_AT_ONCE):
                examples = rows[first : first + _VALIDATION_ROWS_AT_ONCE]
                total += await summed_loss(self.trainer, examples)
                tokens += loss_tokens(examples)
        self.events.metrics(self.stopping.step, {"validation/loss": total / tokens})
        self.events.progress(self.stopping.note_score(-total / tokens, f"loss {total / tokens:.4f}"))

    async def _save(self) -> None:
        step, token_ids = self.stopping.step, probe_tokens([self._examples.longest()])
        probe = Probe(token_ids=token_ids, logprobs=await self.trainer.call(Trainer.logprobs, token_ids))
        await self._begin_checkpoint(probe, DataPosition(drawn=step * self.job.train.batch_size))

    def _show(self, example: Prompt) -> None:
        learnt = [token for token, counts in zip(example.response_ids, example.loss_mask, strict=True) if counts]
        self.events.progress(describe_example(example.text, Tokenizer(self.job.model.folder).decode(learnt)))
