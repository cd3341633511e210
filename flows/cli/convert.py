"""`reprise convert`: between Hugging Face and Megatron checkpoints. It needs no server."""

from argparse import Namespace
from pathlib import Path

from reprise.engines.conversion.request import convert_folder
from reprise.flows.cli.outcome import Outcome


def convert(arguments: Namespace) -> Outcome:
    ranks = {key: getattr(arguments, key) for key in ("tensor", "pipeline", "expert")}
    done = convert_folder(arguments.source, Path(arguments.target), arguments.to, ranks)
    return Outcome(done.model_dump(mode="json"), done.describe())
