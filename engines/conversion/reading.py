"""Reads the weights of a Megatron checkpoint one at a time, whatever layout saved it."""

import math
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from reprise.engines.conversion.chunks import Chunks
from reprise.engines.models.checksums import OPTIMIZER_PREFIX
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import Weight, label, weight_map


class CheckpointReader:
    def __init__(self, folder: Path, model: ModelShape) -> None:
        self.weights = weight_map(model)
        self._stored = Chunks(folder)
        stacks = {weight.name for weight in self.weights if weight.expert is not None}
        self._chunks: dict[str, list[dcp.ChunkStorageMetadata]] = defaultdict(list)
        for name, entry in self._stored.entries.items():
            for chunk in () if name.startswith(OPTIMIZER_PREFIX) else entry.chunks:
                self._chunks[label(name, chunk.offsets[0] if name in stacks else None)].append(chunk)
        self._require_every_weight()

    def dtype(self, weight: Weight) -> torch.dtype:
        return self._stored.entries[weight.name].properties.dtype

    def read(self, weight: Weight) -> torch.Tensor:
        """With the rows that pad a vocabulary."""
        return self._stored.read(weight.name, self._chunks[weight.label], self._stored_shape(weight))

    def _stored_shape(self, weight: Weight) -> tuple[int, ...]:
        return tuple(self._stored.entries[weight.name].size)[weight.expert is not None :]

    def _require_every_weight(self) -> None:
        if extra := sorted(self._chunks.keys() - {weight.label for weight in self.weights}):
            raise self._stored.damaged(f"{extra[0]} has no place in the model")
        for weight in self.weights:
            if weight.label not in self._chunks:
                raise self._stored.damaged(f"{weight.label} is missing")
            shape = self._stored_shape(weight)
            rows = min(shape[0], weight.shape[0]) if weight.is_padded else shape[0]
            if (rows, *shape[1:]) != weight.shape:
                raise self._stored.damaged(f"{weight.label} has shape {shape}, not {weight.shape}")
            if sum(math.prod(chunk.sizes) for chunk in self._chunks[weight.label]) != math.prod(shape):
                raise self._stored.damaged(f"a part of {weight.label} is missing")
