"""Finds the teacher of a distillation, and makes sure that it can score the student's tokens."""

from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import read_json
from reprise.artifacts.recipe.schema import Lora, Train
from reprise.engines.models.shape import read_outline
from reprise.engines.trainers.support import require_tensors


def require_teacher(teacher: Path, student: Path, train: Train) -> None:
    require_tensors(train.model_copy(update={"lora": Lora(), "freeze_vision": True}), teacher)
    theirs, ours = _ids_of(teacher), _ids_of(student)
    for token in (token for token, number in ours.items() if theirs.get(token) != number):
        raise InputError(
            f"The teacher's tokenizer does not give {token!r} the id {ours[token]}, as the student's does. "
            "Set `algorithm.teacher.path` to a model of the same family."
        )
    if (fewer := read_outline(teacher).vocabulary) < (more := read_outline(student).vocabulary):
        raise InputError(f"The teacher scores {fewer} ids, but the student can write {more}. Use a larger teacher.")


def _ids_of(model: Path) -> dict[str, int]:
    tokenizer = read_json(model / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # a unigram model's, in which an id is a place
        vocabulary = {token: place for place, (token, _) in enumerate(vocabulary)}
    return vocabulary | {each["content"]: each["id"] for each in tokenizer.get("added_tokens", ())}
