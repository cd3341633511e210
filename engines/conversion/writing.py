"""Writes weights as a Megatron distributed checkpoint, one at a time, in the form that any layout can load."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from reprise.artifacts.files import flushing_in_background
from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.conversion.ahead import read_ahead
from reprise.engines.models.layouts import expert_tensor_ranks, padded_vocabulary
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import Weight, weight_map

FILE_BYTES = 1 << 30
_MEGATRON_FORMAT = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write_checkpoint(read: Callable[[Weight], torch.Tensor], model: ModelShape, layout: Parallel, folder: Path) -> None:
    """torch's own writer holds every tensor of a file until the file is whole, so it writes only the metadata."""
    entries: dict[str, dcp.TensorStorageMetadata] = {}
    results: list[WriteResult] = []
    weights = weight_map(model)
    tensors = read_ahead(read, weights)
    files = [folder / "__0_0.distcp"]

    def append(name: str, offsets: torch.Size, piece: torch.Tensor) -> None:
        with files[-1].open("ab") as file:
            start = file.tell()
            torch.save(piece, file)
            place = _StorageInfo(files[-1].name, start, file.tell() - start)
        results.append(WriteResult(dcp.metadata.MetadataIndex(name, offsets), place.length, place))
        if place.offset + place.length > FILE_BYTES:
            flush(files[-1])
            files.append(folder / f"__{len(files)}_0.distcp")

    with flushing_in_background() as flush:
        for weight in weights:
            size = (padded_vocabulary(model, layout), *weight.shape[1:]) if weight.is_padded else weight.shape
            stack = [] if weight.expert is None or not model.experts else [(weight.expert, model.experts.count)]
            for offset, piece in _pieces(weight, next(tensors), size, layout):
                chunk = dcp.ChunkStorageMetadata(
                    torch.Size([*(expert for expert, _ in stack), *offset]), piece[(None,) * len(stack)].shape
                )
                whole = torch.Size([*(count for _, count in stack), *size])
                empty = dcp.TensorStorageMetadata(dcp.metadata.TensorProperties(piece.dtype), whole, [])
                entries.setdefault(weight.name, empty).chunks.append(chunk)
                append(weight.name, chunk.offsets, piece.view(chunk.sizes))
                del piece  # before the next one is made

    writer = dcp.FileSystemWriter(folder)
    writer.set_up_storage_writer(is_coordinator=True)
    writer.finish(dcp.Metadata(entries), [results])
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps(_MEGATRON_FORMAT))


def _pieces(
    weight: Weight, whole: torch.Tensor, size: tuple[int, ...], layout: Parallel
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Cut as the tensor-parallel ranks will read it, since a rank must read all of any piece that it needs."""
    count = layout.tensor if weight.expert is None else expert_tensor_ranks(layout)
    if weight.axis is None:
        count = 1
    elif count > 1 and weight.groups == 1:
        count *= len(weight.parts)  # each rank has its share of every part
    axis = weight.axis or 0
    length = size[axis] // count
    for start in range(0, size[axis], length):
        offset, shape = [0] * len(size), list(size)
        offset[axis], shape[axis] = start, length
        yield offset, _on_its_own(whole[(slice(None),) * axis + (slice(start, start + length),)], shape)


def _on_its_own(view: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Padded with rows of zeros, and with no more memory behind it, all of which `torch.save` would write."""
    if list(view.shape) == shape and view.untyped_storage().nbytes() == view.nbytes:
        return view
    piece = view.new_empty(shape)
    piece[: len(view)] = view
    piece[len(view) :] = 0
    return piece
