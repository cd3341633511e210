"""What a checkpoint keeps of the Hugging Face model that it came from, so that it can become one again."""

from pathlib import Path
from typing import ClassVar

from reprise.artifacts.documents import Document
from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import copy_all_but_weights
from reprise.artifacts.recipe.schema import Lora, Precision
from reprise.artifacts.tensor_files import stored_tensors

FOLDER = "hugging_face"
_RECORD = "origin.json"


class Origin(Document):
    stores_head: bool
    """Some models store their output layer although it is tied to the embedding."""
    checksums: dict[str, int] = {}
    """Of a checkpoint that `convert` wrote. A trained one has them in its state."""


class FsdpRecord(Document):
    """Marks a checkpoint of FSDP, which has only the weights that were trained."""

    FILE: ClassVar[str] = "fsdp.json"

    model: Path
    """The starting model, which has the others."""
    tensors: dict[str, tuple[int, ...]]
    """The shapes in that model's files."""
    precision: Precision
    lora: Lora

    @classmethod
    def find(cls, checkpoint: Path) -> "FsdpRecord | None":
        return cls.read(checkpoint / cls.FILE) if (checkpoint / cls.FILE).exists() else None


def keep_origin(model: Path, checkpoint: Path, checksums: dict[str, int] | None = None) -> None:
    origin = Origin(stores_head="lm_head.weight" in stored_tensors(model), checksums=checksums or {})
    origin.write(checkpoint / FOLDER / _RECORD)
    copy_all_but_weights(model, checkpoint / FOLDER)


def read_origin(checkpoint: Path) -> Origin:
    if not (checkpoint / FOLDER / _RECORD).is_file():
        raise InputError(
            f"{checkpoint} is not a checkpoint of Reprise's: it has no {FOLDER}/{_RECORD}. "
            "Give a run's `checkpoints/step-N`, or a folder that `reprise convert --to megatron` wrote."
        )
    return Origin.read(checkpoint / FOLDER / _RECORD)
