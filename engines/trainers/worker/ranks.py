"""One rank of a trainer or of a reference worker, on any back end. The default process group must exist."""

import random
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import torch
import torch.distributed as dist

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.rollouts import from_table
from reprise.engines.system.process_groups import join_group, reach_store
from reprise.engines.system.transfer import Bucket, Rendezvous
from reprise.engines.trainers.base import OldLogprobs, Progress, TrainerSettings
from reprise.engines.trainers.micro_batches import loss_tokens, prefix_groups, prompt_groups
from reprise.engines.trainers.ops.peak_rate import peak_rate
from reprise.engines.trainers.worker.checkpointing import Checkpointer
from reprise.engines.trainers.worker.engine import Engine, Weights
from reprise.engines.trainers.worker.forward_backward import ForwardBackward
from reprise.engines.trainers.worker.learner import Learner, mini_batches
from reprise.engines.trainers.worker.sender import WeightSender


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

    def step(
        self, batch: pa.Table, old_logprobs: OldLogprobs | None = None, time_share: float = 0.0
    ) -> dict[str, float]:
        metrics = self._learner.step(from_table(batch), old_logprobs, time_share)
        self.engine.end_step()
        return metrics

    def fine_tune(self, examples: Sequence[Prompt], time_share: float = 0.0) -> dict[str, float]:
        metrics = self._learner.fine_tune(examples, time_share)
        self.engine.end_step()
        return metrics

    def summed_loss(self, examples: Sequence[Prompt]) -> float:
        return -float(self.engine.score(prefix_groups(examples), loss_tokens(examples)).sum())

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self.engine.forward_backward.score_text(token_ids)

    def score_batch(self, batch: pa.Table, by_reference: bool) -> list[float]:
        samples = from_table(batch)
        groups = prompt_groups(samples, range(len(samples)), replays=not by_reference)
        return self.engine.score(groups, sum(len(sample.logprobs) for sample in samples), by_reference).tolist()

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

    def __init__(
        self, settings: TrainerSettings, device: torch.device, model: ForwardBackward, weights: Weights
    ) -> None:
        self._settings = settings
        self._device = device
        self._model = model
        self._weights = weights

    def score(self, batch: pa.Table, after_first_update: bool) -> list[float]:
        samples = from_table(batch)
        first = len(mini_batches(len(samples), self._settings.train)[0]) if after_first_update else 0
        tokens = sum(len(sample.logprobs) for sample in samples)
        groups = prompt_groups(samples, range(first, len(samples)), replays=after_first_update)
        return self._model.score(groups, tokens).tolist()

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self._model.score_text(token_ids)

    def part_checksums(self, parts: Sequence[str]) -> list[int]:
        return self._weights.part_checksums(parts)

    def join_sync_group(self, rendezvous: Rendezvous) -> None:
        timeout = timedelta(seconds=self._settings.timeout_seconds)
        self._group = join_group(reach_store(rendezvous, timeout), rendezvous, 1 + dist.get_rank(), timeout)

    def receive(self, bucket: Bucket) -> None:
        dtype = getattr(torch, bucket.precision)
        tensors = {name: torch.empty(shape, dtype=dtype, device=self._device) for name, shape in bucket.shapes.items()}
        for tensor in tensors.values():
            dist.broadcast(tensor, 0, self._group)
        arrived = [weight for weight in self._weights.weights if weight.parts.keys() <= tensors.keys()]
        self._weights.take(arrived, tensors.__getitem__)

    def load(self, model: Path) -> None:
        self._weights.load(model)
