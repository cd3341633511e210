"""Converts a checkpoint to a Hugging Face folder, or such a folder to Megatron. `reprise convert` runs this module.

Its arguments are `hf` or `megatron`, the source, the target, and the layout as JSON. It prints the seconds it took.
"""

import sys
import time
from pathlib import Path

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files.atomic import flush_folder
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.accelerators import host_accelerator
from reprise.engines.trainers.backends import backend_that_wrote
from reprise.engines.trainers.megatron.conversion import to_megatron


def to_hugging_face(checkpoint: Path, model: Path, starting_model: Path | None = None) -> None:
    """A checkpoint that holds only the trained weights takes the others from `starting_model`, if that has moved."""
    backend_that_wrote(checkpoint).export(checkpoint, model, starting_model)


def convert(to: str, source: Path, target: Path, layout: Parallel) -> float:
    """Returns the seconds that it took, until the result was on disk."""
    start = time.monotonic()
    if to == "hf":
        host_accelerator().prepare_transformers()
        to_hugging_face(source, target)
    else:
        to_megatron(source, target, layout)
    flush_folder(target)
    return time.monotonic() - start


if __name__ == "__main__":
    direction, source, target, layout = sys.argv[1:]
    try:
        print(convert(direction, Path(source), Path(target), Parallel.model_validate_json(layout)))
    except RepriseError as error:
        print(error)
        sys.exit(InputError.exit_code)
