"""The part of `reprise convert` that needs torch. Arguments: the direction, both folders, and the layout as JSON."""

import sys
import time
from pathlib import Path

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files import flush_folder
from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.accelerators import host_accelerator
from reprise.engines.conversion.directions import to_hugging_face, to_megatron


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
