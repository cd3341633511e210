"""Writes and reads a Megatron distributed checkpoint. Each rank handles its own shards."""

from collections import Counter, defaultdict
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies.base import SaveShardedStrategy
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from torch.distributed.checkpoint import CheckpointException

from reprise.artifacts.errors import EngineError
from reprise.engines.models.checksums import checksum
from reprise.engines.models.weight_map import label
from reprise.engines.trainers.base import Progress, TrainerSettings
from reprise.engines.trainers.megatron.optimizer import ShardedOptimizer
from reprise.engines.trainers.megatron.weights import ShardedWeights
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.worker.checkpointing import (
    BackgroundSave,
    Staging,
    cause_of,
    random_state,
    set_random_state,
    summed_over_ranks,
    unreadable,
)


class _ThreadedStrategy(SaveShardedStrategy):
    """Writes Megatron's format `torch_dist` through a BackgroundSave.

    Megatron's own writer forks. In a Ray actor its child sometimes crashes, and is then waited for without end.
    """

    can_handle_sharded_objects = True  # there are none

    def __init__(self, save: BackgroundSave) -> None:
        super().__init__("torch_dist", 1)
        self._save = save

    def save(self, state: dict[str, dict[int, ShardedTensor]], folder: str) -> None:
        own = [piece for piece in state["tensors"].values() if is_main_replica(piece.replica_id)]

        def state_of(stage: Staging) -> dict[str, Any]:
            pieces = defaultdict[str, list[ShardedTensor]](list)
            for piece in map(copy, own):
                piece.data = stage(piece.data)
                pieces[piece.key].append(piece)
            return mcore_to_pyt_state_dict(pieces)

        size = sum(piece.data.nbytes for piece in own)
        self._save.begin(folder, size, state_of, MCoreSavePlanner(flatten_state_dict=False))


class MegatronCheckpointer:
    def __init__(
        self, weights: ShardedWeights, optimizer: ShardedOptimizer, settings: TrainerSettings, device: torch.device
    ) -> None:
        self._weights = weights
        self._optimizer = optimizer
        layout = settings.train.parallel
        self._layout = {**layout.model_dump(), "data": layout.copies}
        self._device = device
        self._save = BackgroundSave(settings.timeout_seconds)
        self._strategy = _ThreadedStrategy(self._save)

    def checksums(self) -> dict[str, int]:
        own: Counter[str] = Counter()
        stacks = tuple({weight.name for weight in self._weights.weights if weight.expert is not None})
        vocabulary = next(weight.shape[0] for weight in self._weights.weights if weight.is_padded)
        for piece in self._tensors()["tensors"].values():
            if is_main_replica(piece.replica_id):
                first = piece.global_offset[0]
                # The padding differs between layouts.
                data = piece.data[: max(0, vocabulary - first)] if piece.allow_shape_mismatch else piece.data
                own[label(piece.key, first if piece.key.endswith(stacks) else None)] += checksum(data)
        return summed_over_ranks(own)

    def begin_save(self, folder: Path, progress: Progress) -> None:
        state = {**self._tensors(), "progress": asdict(progress), "layout": self._layout}
        state["random"] = from_all_ranks(self._random_state())
        try:
            dist_checkpointing.save(state, str(folder), self._strategy)
        except (CheckpointException, OSError, RuntimeError) as error:
            raise EngineError(cause_of(error)) from None

    def finish_save(self, wait: bool) -> bool:
        return self._save.finish(wait)

    def load(self, folder: Path) -> Progress:
        try:
            state = dist_checkpointing.load(self._tensors(), str(folder))  # in place
        except CheckpointException as error:
            raise unreadable(folder, error) from None
        progress = Progress(**state["progress"])
        self._optimizer.set_updates_made(progress.updates - progress.skipped)
        if state["layout"] == self._layout:
            self._set_random_state(state["random"][dist.get_rank()])
        else:  # other ranks share a row now, and they must draw alike
            self._set_random_state(state["random"][0] | {"megatron": {}})
        return progress

    def _tensors(self) -> dict[str, Any]:
        shards = self._weights.shards
        return {"tensors": dict(enumerate([*(shard.stored() for shard in shards), *self._optimizer.stored(shards)]))}

    def _random_state(self) -> dict[str, Any]:
        own = {self._device.type: tensor_parallel.get_cuda_rng_tracker().get_states()}
        return random_state(self._device) | {"megatron": own}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        set_random_state(state, self._device)
        if self._device.type in state["megatron"]:
            tensor_parallel.get_cuda_rng_tracker().set_states(state["megatron"][self._device.type])
