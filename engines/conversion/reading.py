"""Reads the weights of a Megatron checkpoint one at a time, whatever layout saved it."""

import dataclasses
import enum
import math
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.utils import _create_file_view

from reprise.artifacts.documents import DamagedError
from reprise.engines.models.checksums import OPTIMIZER_PREFIX
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import Weight, label, weight_map

_PLAIN_NAMES = {("torch", "Size"), ("torch.serialization", "_get_layout"), ("pathlib", "PosixPath")}


class _MetadataUnpickler(pickle.Unpickler):
    """Builds torch's records of a checkpoint and nothing else, so one from elsewhere cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in ("torch", "pathlib") and "." not in name:
            found = super().find_class(module, name)
            is_record = dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta)
            if (module, name) in _PLAIN_NAMES or isinstance(found, torch.dtype):
                return found
            if is_record and found.__module__.startswith("torch.distributed.checkpoint."):
                return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


class CheckpointReader:
    def __init__(self, folder: Path, model: ModelShape) -> None:
        self._folder = folder
        self.weights = weight_map(model)
        try:
            with (folder / ".metadata").open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise self._damaged(f"its .metadata cannot be read ({error})") from None
        stacks = {weight.name for weight in self.weights if weight.expert is not None}
        self._chunks: dict[str, list[dcp.ChunkStorageMetadata]] = defaultdict(list)
        for name, entry in self._metadata.state_dict_metadata.items():
            if isinstance(entry, dcp.TensorStorageMetadata) and not name.startswith(OPTIMIZER_PREFIX):
                for chunk in entry.chunks:
                    self._chunks[label(name, chunk.offsets[0] if name in stacks else None)].append(chunk)
        self._require_every_weight()

    def dtype(self, weight: Weight) -> torch.dtype:
        return self._metadata.state_dict_metadata[weight.name].properties.dtype

    def read(self, weight: Weight) -> torch.Tensor:
        """With the rows that pad a vocabulary."""
        shape, chunks = self._stored_shape(weight), self._chunks[weight.label]
        if len(chunks) == 1:
            return self._read_chunk(weight, chunks[0]).reshape(shape)
        whole = torch.empty(shape, dtype=self.dtype(weight))
        for chunk in chunks:
            box = zip(chunk.offsets[-len(shape) :], chunk.sizes[-len(shape) :], strict=True)
            whole[tuple(slice(start, start + size) for start, size in box)] = self._read_chunk(weight, chunk)
        return whole

    def _read_chunk(self, weight: Weight, chunk: dcp.ChunkStorageMetadata) -> torch.Tensor:
        place = self._metadata.storage_data[dcp.metadata.MetadataIndex(weight.name, chunk.offsets)]
        try:
            with (self._folder / Path(place.relative_path).name).open("rb") as file:
                return torch.load(_create_file_view(file, place.offset, place.length), "cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            raise self._damaged(f"{weight.label} cannot be read from {place.relative_path}") from None

    def _stored_shape(self, weight: Weight) -> tuple[int, ...]:
        return tuple(self._metadata.state_dict_metadata[weight.name].size)[weight.expert is not None :]

    def _require_every_weight(self) -> None:
        if extra := sorted(self._chunks.keys() - {weight.label for weight in self.weights}):
            raise self._damaged(f"{extra[0]} has no place in the model")
        for weight in self.weights:
            if weight.label not in self._chunks:
                raise self._damaged(f"{weight.label} is missing")
            shape = self._stored_shape(weight)
            rows = min(shape[0], weight.shape[0]) if weight.is_padded else shape[0]
            if (rows, *shape[1:]) != weight.shape:
                raise self._damaged(f"{weight.label} has shape {shape}, not {weight.shape}")
            if sum(math.prod(chunk.sizes) for chunk in self._chunks[weight.label]) != math.prod(shape):
                raise self._damaged(f"a part of {weight.label} is missing")

    def _damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self._folder} is damaged: {problem}. Use another, or copy it again.")
