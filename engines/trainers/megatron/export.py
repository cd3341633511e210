"""Reads a Megatron checkpoint as Hugging Face tensors: in one process, one at a time, whatever layout saved it."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from reprise.artifacts.errors import EngineError
from reprise.engines.models.fusing import unfuse
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import weight_map


class _Reader(dcp.FileSystemReader):
    """Reads the checkpoint's metadata once, not for every tensor."""

    _metadata = None

    def read_metadata(self, *args: object, **options: object) -> dcp.Metadata:
        if self._metadata is None:
            self._metadata = super().read_metadata(*args, **options)
        return self._metadata


def read_tensors(checkpoint: Path, shape: ModelShape) -> Iterator[tuple[str, torch.Tensor]]:
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    reader = _Reader(checkpoint)
    stored = {
        name: entry
        for name, entry in reader.read_metadata().state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata) and not name.startswith("optimizer.")
    }
    weights = weight_map(shape)
    if unmatched := sorted(stored.keys() ^ {weight.name for weight in weights}):
        raise EngineError(f"The checkpoint {checkpoint} and the weight map disagree about {unmatched[0]}.")
    for weight in weights:
        fused = torch.empty(stored[weight.name].size, dtype=stored[weight.name].properties.dtype)
        dcp.load({weight.name: fused}, storage_reader=reader, no_dist=True)
        yield from unfuse(weight, fused).items()
