"""The two conversions. Both stream, and keep every bit of every weight."""

from collections.abc import Iterator
from pathlib import Path

import torch

from reprise.artifacts import origins
from reprise.artifacts.checkpoints import Checkpoint
from reprise.artifacts.documents import DamagedError
from reprise.artifacts.recipe.schema import Parallel
from reprise.artifacts.tensor_files import TensorType
from reprise.engines.conversion.ahead import read_ahead
from reprise.engines.conversion.reading import CheckpointReader
from reprise.engines.conversion.writing import write_checkpoint
from reprise.engines.models.checksums import checksum
from reprise.engines.models.fusing import fuse, unfuse
from reprise.engines.models.hugging_face import read_tensor, write_model
from reprise.engines.models.inventory import require_mapped_tensors
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import EMBEDDING, HEAD, Weight


def to_megatron(model: Path, checkpoint: Path, layout: Parallel) -> None:
    stored, checksums = require_mapped_tensors(model), dict[str, int]()

    def read(weight: Weight) -> torch.Tensor:
        parts = {name: read_tensor(stored[name]) for name in weight.parts}
        checksums[weight.label] = sum(map(checksum, parts.values()))
        return fuse(weight, parts.pop)

    checkpoint.mkdir(parents=True, exist_ok=True)
    write_checkpoint(read, ModelShape.read(model), layout, checkpoint)
    origins.keep_origin(model, checkpoint, checksums)


def to_hugging_face(checkpoint: Path, model: Path, starting_model: Path | None = None) -> None:
    """`starting_model` is where that is now, if a checkpoint needs it."""
    if record := origins.FsdpRecord.find(checkpoint):
        from reprise.engines.conversion.from_fsdp import FsdpExport  # transformers takes seconds to import

        return FsdpExport(checkpoint, record.model_copy(update={"model": starting_model or record.model})).write(model)
    origin, shape = origins.read_origin(checkpoint), ModelShape.read(checkpoint / origins.FOLDER)
    saved = Checkpoint.open(checkpoint).state.checksums if Checkpoint.was_trained(checkpoint) else origin.checksums
    reader = CheckpointReader(checkpoint, shape)

    def names(part: str) -> list[str]:
        return [part, HEAD] if part == EMBEDDING and shape.tied and origin.stores_head else [part]

    def tensors() -> Iterator[torch.Tensor]:
        fused = read_ahead(reader.read, reader.weights)
        for weight in reader.weights:
            parts = unfuse(weight, next(fused))
            # What an earlier release converted has none.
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
    write_model(types, tensors(), checkpoint / origins.FOLDER, model)
