"""The two conversions. Both stream, and keep every bit of every weight. `reprise convert` runs this as a program."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files.atomic import flush_folder
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.tensor_files import TensorType
from reprise.artifacts.formats import checkpoints
from reprise.artifacts.formats.checkpoints import Checkpoint
from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.accelerators import host_accelerator
from reprise.engines.conversion.megatron import CheckpointReader, read_ahead, write_checkpoint
from reprise.engines.models.checksums import checksum
from reprise.engines.models.config import ModelShape
from reprise.engines.models.hugging_face import fuse, read_tensor, unfuse, write_model
from reprise.engines.models.weight_map import EMBEDDING, HEAD, Weight, require_mapped_tensors


# JOINED: The two conversions. Both stream, and keep every bit of every weight.
def to_megatron(model: Path, checkpoint: Path, layout: Parallel) -> None:
    stored, checksums = require_mapped_tensors(model), dict[str, int]()

    def read(weight: Weight) -> torch.Tensor:
        parts = {name: read_tensor(stored[name]) for name in weight.parts}
        checksums[weight.label] = sum(map(checksum, parts.values()))
        return fuse(weight, parts.pop)

    checkpoint.mkdir(parents=True, exist_ok=True)
    write_checkpoint(read, ModelShape.read(model), layout, checkpoint)
    checkpoints.keep_origin(model, checkpoint, checksums)


def to_hugging_face(checkpoint: Path, model: Path, starting_model: Path | None = None) -> None:
    """`starting_model` is where that is now, if a checkpoint needs it."""
    if record := checkpoints.FsdpRecord.find(checkpoint):
        from reprise.engines.conversion.from_fsdp import FsdpExport  # transformers takes seconds to import

        return FsdpExport(checkpoint, record.model_copy(update={"model": starting_model or record.model})).write(model)
    origin, shape = checkpoints.read_origin(checkpoint), ModelShape.read(checkpoint / checkpoints.FOLDER)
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
    write_model(types, tensors(), checkpoint / checkpoints.FOLDER, model)


# JOINED: The part of `reprise convert` that needs torch. Arguments: the direction, both folders, and the layout as JSON.
def convert(to: str, source: Path, target: Path, layout: Parallel) -> float:
    """Gives the seconds that it took, until the result was on disk."""
    start = time.monotonic()
    if to == "megatron":
        to_megatron(source, target, layout)
    else:
        host_accelerator().prepare_transformers()
        to_hugging_face(source, target)
    flush_folder(target)
    return time.monotonic() - start


if __name__ == "__main__":
    direction, source, target, layout = sys.argv[1:]
    try:
        print(convert(direction, Path(source), Path(target), Parallel.model_validate_json(layout)))
    except RepriseError as error:
        print(error)
        sys.exit(InputError.exit_code)
