"""Converts between a Hugging Face folder and a Megatron distributed checkpoint of any layout.

It holds one weight at a time, keeps every bit, and needs no Megatron.
"""

import json
import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.atomic import flushing_in_background
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.tensor_files import TensorType, stored_tensors
from reprise.artifacts.formats import checkpoints
from reprise.artifacts.formats.checkpoints import Checkpoint, CheckpointState
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.models.checksums import OPTIMIZER_PREFIX, checksum, require_checksums
from reprise.engines.models.config import read_family_config, require_tensors
from reprise.engines.models.families.base import FamilyConfig
from reprise.engines.models.hugging_face import fuse, read_tensor, unfuse, write_model
from reprise.engines.models.layouts import expert_tensor_ranks, padded_vocabulary
from reprise.engines.models.weight_map import EMBEDDING, HEAD, Weight, first_mismatch, label
from reprise.engines.trainers.worker.checkpointing import Chunks

FILE_BYTES = 1 << 30
_MEGATRON_FORMAT = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def to_megatron(model: Path, checkpoint: Path, layout: Parallel) -> None:
    config, stored, checksums = read_family_config(model), require_tensors(model), dict[str, int]()

    def read(weight: Weight) -> torch.Tensor:
        parts = {name: read_tensor(stored[name]) for name in weight.parts}
        checksums[weight.label] = sum(map(checksum, parts.values()))
        return fuse(weight, parts.pop)

    checkpoint.mkdir(parents=True, exist_ok=True)
    _write_checkpoint(read, config, layout, checkpoint)
    checkpoints.keep_origin(model, checkpoint, checksums)


def export(checkpoint: Path, folder: Path, _starting_model: Path | None) -> None:
    origin, model = checkpoints.read_origin(checkpoint), read_family_config(checkpoint / checkpoints.FOLDER)
    saved = Checkpoint.open(checkpoint).state.checksums if Checkpoint.was_trained(checkpoint) else origin.checksums
    reader = _Reader(checkpoint, model)

    def names(part: str) -> list[str]:
        return [part, HEAD] if part == EMBEDDING and model.tied and origin.stores_head else [part]

    def tensors() -> Iterator[torch.Tensor]:
        fused = _read_ahead(reader.read, reader.weights)
        for weight in reader.weights:
            parts = unfuse(weight, next(fused))
            # A checkpoint that an earlier release converted has no checksums.
            if saved and sum(map(checksum, parts.values())) != saved.get(weight.label):
                raise DamagedError(f"The checkpoint {checkpoint} is damaged: {weight.label} is not what was saved.")
            for part in weight.parts:
                yield from [parts.pop(part)] * len(names(part))

    types = {
        name: TensorType(size, str(reader.dtype(weight)).removeprefix("torch."))
        for weight in reader.weights
        for part, size in weight.parts.items()
        for name in names(part)
    }
    write_model(types, tensors(), checkpoint / checkpoints.FOLDER, folder)


def verify_export(folder: Path, state: CheckpointState) -> None:
    """Checks each tensor's name, shape and checksum. Rows in the wrong order are left for the probe to find."""
    stored, model = stored_tensors(folder), read_family_config(folder)
    if problem := first_mismatch(stored, model.weight_map()):
        raise EngineError(f"The export is wrong: {problem}.")
    found = {
        weight.label: sum(checksum(read_tensor(stored[name])) for name in weight.parts) for weight in model.weight_map()
    }
    saved = {label: value for label, value in state.checksums.items() if not label.startswith(OPTIMIZER_PREFIX)}
    require_checksums(saved, found, "The export")


class _Reader:
    def __init__(self, folder: Path, model: FamilyConfig) -> None:
        self.weights = model.weight_map()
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
        """The result includes the rows that pad a vocabulary."""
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


def _write_checkpoint(
    read: Callable[[Weight], torch.Tensor], model: FamilyConfig, layout: Parallel, folder: Path
) -> None:
    """torch's own writer holds every tensor of a file until the file is whole, so it writes only the metadata."""
    entries: dict[str, dcp.TensorStorageMetadata] = {}
    results: list[WriteResult] = []
    weights = model.weight_map()
    tensors = _read_ahead(read, weights)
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


def _read_ahead(read: Callable[[Weight], torch.Tensor], weights: Sequence[Weight]) -> Iterator[torch.Tensor]:
    """Reads the next weight while the caller writes this one."""

    def load(weight: Weight) -> torch.Tensor:
        tensor = read(weight)
        tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()  # a mapped file is read only when it is touched
        return tensor

    with ThreadPoolExecutor(1) as worker:
        pending = [worker.submit(load, weights[0])]
        for following in weights[1:]:
            pending[0].result()
            pending.append(worker.submit(load, following))
            yield pending.pop(0).result()
        yield pending.pop().result()
