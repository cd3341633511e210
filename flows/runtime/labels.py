"""What a user says about a run (its name, tags and note), in its record and in MLflow."""

import re
from collections.abc import Sequence
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.runs import RunRecord
from reprise.artifacts.tracking.journal import PARENT

_NAME = re.compile(r"\w[\w .+/=-]{0,99}")
_TAG = re.compile(r"(\w[\w.-]{0,59})(?:=(.{0,200}))?")
_LONGEST_NOTE = 4000
CHAMPION = "champion"
"""To `reprise compare`, this name means the champion's run."""


def labelled(
    record: RunRecord, name: str | None, tags: Sequence[str] | None, note: str | None, trial: bool
) -> RunRecord:
    if name and (not _NAME.fullmatch(name) or name == CHAMPION):
        raise InputError(f"A run cannot be named {name!r}. Use up to 100 letters, digits, spaces and . + / = - _")
    if len(note or "") > _LONGEST_NOTE:
        raise InputError(f"The note has more than {_LONGEST_NOTE} characters. Shorten it.")
    record.name, record.note, record.is_trial = name or None, _stored(note) if note else None, trial
    record.tags = {key: _stored(value or "") for key, value in map(parsed_tag, tags or ())}
    return record


def parsed_tag(text: str) -> tuple[str, str | None]:
    if not (found := _TAG.fullmatch(text)):
        raise InputError(f"{text!r} is no tag. Write KEY or KEY=VALUE, with letters, digits and . - _ in the key.")
    return found[1], found[2]


def mlflow_tags(record: RunRecord) -> dict[str, Any]:
    own = {"mlflow.runName": record.name, "mlflow.note.content": record.note, PARENT: record.parent}
    own["reprise.forked_from"] = record.fork.title if record.fork else None
    tags = {f"tag.{key}": value for key, value in record.tags.items()}
    return {key: value for key, value in own.items() if value} | tags | {"reprise.trial": str(record.is_trial).lower()}


def _stored(text: str) -> str:
    """An argument can hold bytes that are not UTF-8."""
    return without_secrets(text).encode(errors="replace").decode()
