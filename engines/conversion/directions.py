"""The two conversions. Both stream, and keep every bit of every weight."""

from collections.abc import Iterator
from pathlib import Path

import torch

from reprise.artifacts import origins
from reprise.artifacts.recipe.schema import Parallel
from reprise.artifacts.tensor_files import TensorType
from reprise.engines.conversion.ahead import read_ahead
from reprise.engines.conversion.reading import CheckpointReader
from reprise.engines.conversion.writing import write_checkpoint
from reprise.engines.models.fusing import fuse, unfuse
from reprise.engines.models.hugging_face import read_tensor, write_model
from reprise.engines.models.inventory import require_mapped_tensors
from reprise.engines.models.shape import ModelShape
from reprise.engines.models.weight_map import EMBEDDING, HEAD, Weight


def to_megatron(model: Path, checkpoint: Path, layout: Parallel) -> None:
    stored = require_mapped_tensors(model)

    def read(weight: Weight) -> torch.Tensor:
        return fuse(weight, lambda name: read_tensor(stored[name]))

    origins.keep_origin(model, checkpoint)
    write_checkpoint(read, ModelShape.read(model), layout, checkpoint)


def to_hugging_face(checkpoint: Path, model: Path, starting_model: Path | None = None) -> None:
    """`starting_model` is where that is now, if a checkpoint needs it."""
    if record := origins.FsdpRecord.find(checkpoint):
        from reprise.engines.conversion.from_fsdp import FsdpExport  # transformers takes seconds to import

        return FsdpExport(checkpoint, record.model_copy(update={"model": starting_model or record.model})).write(model)
    origin, shape = origins.read_origin(checkpoint), ModelShape.read(checkpoint / origins.FOLDER)
    reader = CheckpointReader(checkpoint, shape)

    def names(part: str) -> list[str]:
        return [part, HEAD] if part == EMBEDDING and shape.tied and origin.stores_head else [part]

    def tensors() -> Iterator[torch.Tensor]:
        fused = read_ahead(reader.read, reader.weights)
        for weight in reader.weights:
            parts = unfuse(weight, next(fused))
            for part in weight.parts:
                yield from [parts.pop(part)] * len(names(part))

    types = {
        name: TensorType(size, str(reader.dtype(weight)).removeprefix("torch."))
        for weight in reader.weights
        for part, size in weight.parts.items()
        for name in names(part)
    }
    write_model(types, tensors(), checkpoint / origins.FOLDER, model)
