"""The Trainer protocol on any back end. It needs a default process group, from Ray actors or from torchrun."""

import random
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import torch

from reprise.artifacts.data.prompts import Prompt
from reprise.artifacts.rollouts import from_table
from reprise.engines.accelerators import find_accelerator
from reprise.engines.rl.micro_batches import trees_of
from reprise.engines.sft.prefixes import loss_tokens, prefix_trees
from reprise.engines.trainers.base import Bucket, OldLogprobs, Progress, Rendezvous, TrainerSettings
from reprise.engines.trainers.checkpointing import Checkpointer
from reprise.engines.trainers.engine import Engine
from reprise.engines.trainers.learner import Learner
from reprise.engines.trainers.peak import peak_rate
from reprise.engines.trainers.sender import WeightSender


class TrainerRank:
    def __init__(self, settings: TrainerSettings, engine: Engine, checkpointer: Checkpointer) -> None:
        self._accelerator = find_accelerator(settings.accelerator)
        self._dtype = getattr(torch, settings.precision)
        # Alike on all ranks, since those that share a row must compute the same loss.
        random.seed(settings.seed)
        torch.manual_seed(settings.seed)

        self.engine = engine
        self._learner = Learner(engine, settings.method, settings.train)
        self._checkpointer = checkpointer
        self._sender = WeightSender(engine.weights, settings)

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
        return -float(self.engine.score(prefix_trees(examples), loss_tokens(examples)).sum())

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self.engine.passes.score_text(token_ids)

    def score_batch(self, batch: pa.Table, by_reference: bool) -> list[float]:
        samples = from_table(batch)
        trees = trees_of(samples, range(len(samples)), replays=not by_reference)
        return self.engine.score(trees, sum(len(sample.logprobs) for sample in samples), by_reference).tolist()

    def peak_rate(self) -> float:
        if torch.distributed.get_rank():  # ranks may share a device
            return 0.0
        rate = peak_rate(self._accelerator, self._dtype)
        self._accelerator.release_memory()
        return rate

    def checksums(self) -> dict[str, int]:
        return self._checkpointer.checksums()

    def part_checksums(self, parts: Sequence[str]) -> list[int]:
        return self.engine.weights.part_checksums(parts)

    def begin_save(self, folder: Path) -> None:
        self._accelerator.release_memory()
        self._checkpointer.begin_save(folder, self._learner.progress)

    def finish_save(self, wait: bool) -> bool:
        return self._checkpointer.finish_save(wait)

    def load(self, folder: Path) -> Progress:
        self._learner.progress = self._checkpointer.load(folder)
        return self._learner.progress

    def open_sync_group(self, receiver: str, host: str, ranks: int) -> Rendezvous | None:
        return self._sender.open_group(receiver, host, ranks)

    def join_sync_group(self, receiver: str) -> str | None:
        return self._sender.join_group(receiver)

    def close_sync_group(self, receiver: str) -> None:
        self._sender.close_group(receiver)

    def buckets(self) -> list[Bucket]:
        return self._sender.buckets

    def send(self, bucket: int, receivers: Sequence[str]) -> dict[str, str]:
        return self._sender.send(bucket, receivers)

    def write_weights(self, folder: Path) -> None:
        self._sender.write(folder)

    def release_memory(self, keep_weights: bool) -> None:
        self.engine.park(keep_weights)
        self._accelerator.release_memory()

    def restore_memory(self) -> None:
        self.engine.parking.restore()
