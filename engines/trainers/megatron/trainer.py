"""The Trainer protocol on Megatron-core. It needs a default process group, from Ray actors or from torchrun."""

import random
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import torch
from megatron.core import parallel_state, tensor_parallel

from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.layouts import expert_tensor_ranks
from reprise.engines.rl.micro_batches import Answer, Tree
from reprise.engines.trainers.base import Bucket, Progress, Rendezvous, TrainerSettings
from reprise.engines.trainers.learner import Learner
from reprise.engines.trainers.megatron.checkpointing import Checkpointer
from reprise.engines.trainers.megatron.engine import MegatronEngine
from reprise.engines.trainers.megatron.sender import WeightSender


class MegatronTrainer:
    def __init__(self, settings: TrainerSettings) -> None:
        self._accelerator = find_accelerator(settings.accelerator)
        device, layout = torch.device(self._accelerator.torch_device), settings.train.parallel
        timeout = timedelta(seconds=settings.timeout_seconds)
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tensor,
            pipeline_model_parallel_size=layout.pipeline,
            context_parallel_size=layout.context,
            expert_model_parallel_size=layout.expert,
            expert_tensor_parallel_size=expert_tensor_ranks(layout),
            distributed_timeout_minutes=timeout / timedelta(minutes=1),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(settings.seed)
        # Alike on all ranks, since those that share a row must compute the same loss.
        random.seed(settings.seed)
        torch.manual_seed(settings.seed)

        self.engine = MegatronEngine(settings, device)
        self._learner = Learner(self.engine, settings.method, settings.train)
        self._checkpointer = Checkpointer(self.engine.weights, self.engine.optimizer, layout, device)
        self._sender = WeightSender(self.engine.weights, settings.precision, timeout)

    def step(self, batch: pa.Table) -> dict[str, float]:
        metrics = self._learner.step(batch)
        self.engine.gather_new_weights()
        return metrics

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        first, *rest = token_ids
        return self.engine.score([Tree([first], [Answer(rest, 0)])], len(rest), temperature=1.0).tolist()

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

    def open_sync_group(self, host: str, receivers: int) -> Rendezvous | None:
        return self._sender.open_group(host, receivers)

    def join_sync_group(self) -> None:
        self._sender.join_group()

    def buckets(self) -> list[Bucket]:
        return self._sender.buckets

    def send(self, bucket: int) -> None:
        self._sender.send(bucket)
