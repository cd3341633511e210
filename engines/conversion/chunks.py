"""Reads the tensors of a torch distributed checkpoint one at a time, from the chunks that its ranks wrote."""

import dataclasses
import enum
import math
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.utils import _create_file_view

from reprise.artifacts.files.documents import DamagedError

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


class Chunks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise self.damaged(f"its .metadata cannot be read ({error})") from None
        entries = self._metadata.state_dict_metadata.items()
        self.entries = {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}

    def read(self, key: str, chunks: Sequence[dcp.ChunkStorageMetadata], shape: Sequence[int]) -> torch.Tensor:
        """`shape` is of the last axes, which the chunks fill."""
        if len(chunks := [each for each in chunks if math.prod(each.sizes)]) == 1:
            return self._read_chunk(key, chunks[0]).reshape(shape)
        whole = torch.empty(shape, dtype=self.entries[key].properties.dtype)
        for chunk in chunks:
            box = zip(chunk.offsets[-len(shape) :], chunk.sizes[-len(shape) :], strict=True)
            whole[tuple(slice(start, start + size) for start, size in box)] = self._read_chunk(key, chunk)
        return whole

    def damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self._folder} is damaged: {problem}. Use another, or copy it again.")

    def _read_chunk(self, key: str, chunk: dcp.ChunkStorageMetadata) -> torch.Tensor:
        place = self._metadata.storage_data[dcp.metadata.MetadataIndex(key, chunk.offsets)]
        try:
            with (self._folder / Path(place.relative_path).name).open("rb") as file:
                return torch.load(_create_file_view(file, place.offset, place.length), "cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            raise self.damaged(f"{key} cannot be read from {place.relative_path}") from None
