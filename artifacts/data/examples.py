"""From a data file's records, whatever their columns are called, to prompts and answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from reprise.artifacts.data.records import Record, read_records
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Source

Message = dict[str, str]

_USUAL_NAMES = {
    "prompt": ("prompt", "question", "problem", "input", "query", "messages"),
    "answer": ("answer", "target", "label", "ground_truth", "reward_model.ground_truth"),
}
_ROWS_THAT_NAME_COLUMNS = 100
_GSM8K_MARKER = "####"


@dataclass(frozen=True)
class Example:
    place: str
    messages: list[Message]
    answer: str


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    warnings: list[str]


def read_dataset(source: Source) -> Dataset:
    records = list(islice(read_records(source.path), source.limit))
    if not records:
        raise InputError(f"The data set {source.path} is empty. It needs rows with a prompt and an answer.")
    prompt = _find_column(records, "prompt", source.prompt_column)
    answer = _find_column(records, "answer", source.answer_column)
    examples = [Example(record.place, _messages(record, prompt), _answer(record, answer)) for record in records]
    return Dataset(examples, _unused_text(source.path, records[0], prompt, answer))


def _value(record: Record, column: str) -> Any:
    """The value of a column, in any letter case. A dot in the name reaches into a nested record."""
    if column in record.columns:
        return record.columns[column]
    value: Any = record.columns
    for part in column.lower().split("."):
        if not isinstance(value, dict):
            return None
        value = next((item for name, item in value.items() if name.strip().lower() == part), None)
    return value


def _find_column(records: list[Record], role: str, named: str | None) -> str:
    candidates: Sequence[str] = [named] if named else _USUAL_NAMES[role]
    first, sample = records[0], records[:_ROWS_THAT_NAME_COLUMNS]
    found = [name for name in candidates if any(_value(record, name) is not None for record in sample)]
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"{' and '.join(found)} could each be the {role}"
    else:
        problem = f"no {role} under {', '.join(candidates)}; the columns are {', '.join(first.columns) or 'none'}"
    raise InputError(f"{first.place}: {problem}. Name the column with `{role}_column`, beside `path`.")


def _messages(record: Record, column: str) -> list[Message]:
    prompt = _value(record, column)
    if isinstance(prompt, str) and prompt.strip():
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise InputError(
            f"{record.place}: `{column}` must be text, or a list of messages with `role` and `content`. "
            "Mend or remove the row."
        )
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"{record.place}: `{column}` ends with the assistant's reply. Remove that message.")
    try:
        for message in prompt:
            message["content"].encode()
    except UnicodeEncodeError:
        raise InputError(f"{record.place}: `{column}` holds half of a character. Mend or remove the row.") from None
    return [{"role": message["role"], "content": message["content"]} for message in prompt]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _answer(record: Record, column: str) -> str:
    answer = _value(record, column)
    missing = answer is None or (isinstance(answer, float) and math.isnan(answer))
    text = "" if missing or isinstance(answer, list | dict) else str(answer).rpartition(_GSM8K_MARKER)[2].strip()
    if not text:
        raise InputError(f"{record.place}: `{column}` must be one answer, as text or a number. Mend or remove the row.")
    return text


def _unused_text(path: str, first: Record, prompt: str, answer: str) -> list[str]:
    """Some sets split a problem over two columns, and half of it would be trained on unnoticed."""
    used = {prompt.lower(), answer.lower(), "solution"}
    return [
        f"{path}: the text in column `{name}` is not used. The prompt is `{prompt}` alone."
        for name, value in first.columns.items()
        if name.strip().lower() not in used and isinstance(value, str) and sum(map(str.isalpha, value.split())) >= 5
    ]
