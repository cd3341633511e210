"""The Trainer protocol on any back end. It needs a default process group, from Ray or from torchrun."""

import random
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import torch

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.rollouts import from_table
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.system.transfer import Bucket, Rendezvous
from reprise.engines.trainers.base import OldLogprobs, Progress, TrainerSettings
from reprise.engines.trainers.checkpointing import Checkpointer
from reprise.engines.trainers.engine import Engine
from reprise.engines.trainers.learner import Learner
from reprise.engines.trainers.micro_batches import loss_tokens, prefix_groups, prompt_groups
from reprise.engines.trainers.sender import WeightSender

# JOINED: Measures the fastest rate at which a device multiplies matrices, which utilisation is a share of.
_SIZES = (512, 1024, 2048, 4096, 8192)
_SHORTEST_TRIAL_SECONDS = 0.02


def peak_rate(accelerator: Accelerator, dtype: torch.dtype, seconds: float = 0.5) -> float:
    """In operations a second. Sizes grow until one product takes too long to be repeated within about `seconds`."""
    best, share = 0.0, seconds / 3
    with accelerator.whole_device():
        for size in _SIZES:
            # With a generator of its own, so that a run's random numbers stay as they are.
            block = torch.randn(_SIZES[0], _SIZES[0], generator=torch.Generator().manual_seed(0))
            factor = block.to(accelerator.torch_device, dtype).repeat(size // len(block), size // len(block))
            once = _fastest_product(accelerator, factor, share)
            best = max(best, 2 * size**3 / once)
            if 8 * once > share:
                break
    return best


def _fastest_product(accelerator: Accelerator, factor: torch.Tensor, seconds: float) -> float:
    product, times, repeats = torch.mm(factor, factor.T), list[float](), 1
    accelerator.synchronize()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        for _ in range(repeats):
            torch.mm(factor, factor.T, out=product)
        accelerator.synchronize()
        spent = time.perf_counter() - start
        times.append(spent / repeats)
        repeats *= 2 if spent < _SHORTEST_TRIAL_SECONDS else 1
    return min(times)


# JOINED: The Trainer protocol on any back end. It needs a default process group, from Ray actors or from torchrun.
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
        return -float(self.engine.score(prefix_groups(examples), loss_tokens(examples)).sum())

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        return self.engine.passes.score_text(token_ids)

    def score_batch(self, batch: pa.Table, by_reference: bool) -> list[float]:
        samples = from_table(batch)
        trees = prompt_groups(samples, range(len(samples)), replays=not by_reference)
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
        self.engine.offloader.restore()
