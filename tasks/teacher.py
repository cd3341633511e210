"""Makes sure that the teacher of a distillation can score the student's tokens."""

from pathlib import Path

from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.engines.models.shape import read_outline
from reprise.engines.trainers.support import require_tensors


def require_teacher(teacher: Path, student: Path) -> None:
    require_tensors(teacher)
    require_same_ids(teacher, student)


def require_same_ids(teacher: Path, student: Path) -> None:
    theirs, ours = Tokenizer(teacher).ids, Tokenizer(student).ids
    for token in (token for token, number in ours.items() if theirs.get(token) != number):
        raise InputError(
            f"The teacher's tokenizer does not give {token!r} the id {ours[token]}, as the student's does. "
            "Set `algorithm.teacher.path` to a model of the same family."
        )
    if (fewer := read_outline(teacher).vocabulary) < (more := read_outline(student).vocabulary):
        raise InputError(f"The teacher scores {fewer} ids, but the student can write {more}. Use a larger teacher.")
