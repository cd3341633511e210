"""One rank of a trainer or of a reference worker, on any back end. The default process group must exist."""

import random
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.rollouts import Sample, from_table
from reprise.engines.accelerators import find_accelerator
from reprise.engines.sync.plan import Link
from reprise.engines.sync.receiver import WeightReceiver
from reprise.engines.trainers.base import Progress, TrainerSettings
from reprise.engines.trainers.micro_batches import loss_tokens, prefix_groups, prompt_groups
from reprise.engines.trainers.ops.peak_rate import peak_rate
from reprise.engines.trainers.shares import DataRank, Logprobs, Outline, Rows, Share
from reprise.engines.trainers.worker.checkpointing import Checkpointer
from reprise.engines.trainers.worker.engine import Engine, Weights
from reprise.engines.trainers.worker.forward_backward import ForwardBackward
from reprise.engines.trainers.worker.learner import Learner
from reprise.engines.trainers.worker.sender import WeightSender


def _fetch(rows: list[Rows]) -> list[Sample]:
    """One group at a time, and as copies, so that a share may be larger than the node's object store."""
    return [sample for table, numbers in rows for sample in from_table(table().take(numbers))]


def _score(model: ForwardBackward, rows: list[Rows], replays: bool) -> Logprobs:
    samples = _fetch(rows)
    lengths = [len(sample.logprobs) for sample in samples]
    scores = model.score(prompt_groups(samples, range(len(samples)), replays), sum(lengths)).cpu()
    return [array("f", own.tolist()) for own in scores.split(lengths)] if samples else []


class TrainerRank(WeightSender):
    """Implements Trainer."""

    def __init__(self, settings: TrainerSettings, engine: Engine, checkpointer: Checkpointer) -> None:
        super().__init__(engine.weights, settings)
        # Alike on all ranks, since those that share a row must compute the same loss.
        random.seed(settings.seed)
        torch.manual_seed(settings.seed)

        self.engine = engine
        self._learner = Learner(engine, settings.method, settings.train)
        self._checkpointer = checkpointer

    def data_rank(self) -> DataRank:
        return self.engine.forward_backward.data_rank

    def plan_step(self, outline: Outline) -> list[list[int]]:
        updates = self._learner.plan(outline)
        return [] if dist.get_rank() else updates

    def step(self, share: Share, time_share: float = 0.0) -> dict[str, float]:
        def old_logprobs() -> list[float]:
            return [logprob for fetch in share.old_logprobs or () for response in fetch() for logprob in response]

        given = None if share.old_logprobs is None else old_logprobs
        metrics = self._learner.step(share.updates, _fetch(share.rows), given, time_share)
        self.engine.end_step()
        return metrics

    def fine_tune(self, examples: Sequence[Prompt], tokens: int, time_share: float = 0.0) -> dict[str, float]:
        metrics = self._learner.fine_tune(examples, tokens, time_share)
        self.engine.end_step()
        return metrics

    def summed_loss(self, examples: Sequence[Prompt]) -> float:
        return -float(self.engine.score(prefix_groups(examples), loss_tokens(examples)).sum())

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self.engine.forward_backward.score_text(token_ids)

    def score_batch(self, rows: list[Rows], by_reference: bool) -> Logprobs:
        model = self.engine.reference if by_reference else self.engine.forward_backward
        assert model
        return _score(model, rows, replays=not by_reference)

    def peak_rate(self) -> float:
        if dist.get_rank():  # ranks may share a device
            return 0.0
        rate = peak_rate(self._accelerator, getattr(torch, self._settings.precision))
        self._accelerator.release_memory()
        return rate

    def checksums(self) -> dict[str, int]:
        return self._checkpointer.checksums()

    def begin_save(self, folder: Path) -> None:
        self._accelerator.release_memory()
        self._checkpointer.begin_save(folder, self._learner.progress)

    def finish_save(self, wait: bool) -> bool:
        return self._checkpointer.finish_save(wait)

    def load(self, folder: Path) -> Progress:
        self._learner.progress = self._checkpointer.load(folder)
        return self._learner.progress

    def release_memory(self, keep_weights: bool) -> None:
        self.engine.offload(keep_weights)
        self._accelerator.release_memory()

    def restore_memory(self) -> None:
        self.engine.offloader.restore()


class RefWorkerRank:
    """Implements RefWorker: a model that only goes forward, on devices of its own."""

    def __init__(self, settings: TrainerSettings, model: ForwardBackward, weights: Weights) -> None:
        self._settings = settings
        self._model = model
        self._weights = weights
        accelerator = find_accelerator(settings.accelerator)
        self._receiver = WeightReceiver(dist.group.WORLD, accelerator, settings.timeout_seconds)

    def data_rank(self) -> DataRank:
        return self._model.data_rank

    def score(self, rows: list[Rows], replays: bool) -> Logprobs:
        return _score(self._model, rows, replays)

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self._model.score_text(token_ids)

    def part_checksums(self, parts: Sequence[str]) -> list[int]:
        return self._weights.part_checksums(parts)

    def join_sync(self, links: Sequence[Link]) -> None:
        self._receiver.join(links)

    def receive(self, folder: Path | None) -> None:
        weight_of = {name: weight for weight in self._weights.weights for name in weight.parts}
        for tensors in self._receiver.buckets(folder):
            arrived = {weight_of[name].label: weight_of[name] for name in tensors}
            self._weights.take(arrived.values(), tensors.__getitem__)
