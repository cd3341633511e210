"""From the rows of one file, whatever their columns are called, to examples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reprise.artifacts.data.answers import answer_in
from reprise.artifacts.data.columns import (
    SOLUTION,
    Columns,
    find_columns,
    find_role,
    listed,
    unpacked,
    value_at,
)
from reprise.artifacts.data.images import ImageReader
from reprise.artifacts.data.messages import Message as Message
from reprise.artifacts.data.messages import PromptTemplate, messages_in
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.data import Source

_PANDAS_INDEX = "__index_level_0__"
_RECORDS = ("extra_info", "reward_model", "metadata")
_NEVER_PROMPT = {SOLUTION, "explanation", "rationale", "response", "extra_info", "reward_model", "metadata"}
_CHOICES = {"choices", "options", *(f"{start}{label}" for start in ("", "option_", "choice_") for label in "abcd")}
_WORDS_OF_A_TEXT = 5
_LETTERS_OF_A_TEXT = 15


class Example(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    answer: str
    source: str
    """Its own `data_source`, if it has one."""
    columns: Columns
    images: list[bytes]


class Layout:
    """What each column of a file is for, as its first rows show."""

    def __init__(self, source: Source, sample: Sequence[Columns], place: str, file: str = "") -> None:
        self._sample = sample
        self._template = PromptTemplate(source.prompt_template) if source.prompt_template else None
        self._prompt = "" if self._template else find_role(sample, "prompt", source.prompt_column, place)
        self._answer = find_role(sample, "answer", source.answer_column, place)
        self._is_solution = self._answer.strip().lower().endswith(SOLUTION)
        self._in_prompt = self._template_columns(self._template, place) if self._template else [self._prompt]
        if self._answer in self._in_prompt:
            raise InputError(f"{place}: the prompt would give away the answer, `{self._answer}`. Use another column.")
        self._source = next(iter(find_columns(sample, "data_source")), "data_source")
        self._tools = next(iter(find_columns(sample, "tools")), "tools")
        self._images = ImageReader(source, sample, place, file)
        self._taken = {self._prompt, self._answer, self._source, _PANDAS_INDEX}

    def example(self, columns: Columns) -> Example:
        """Raises BrokenRow."""
        column = self._images.column_of(columns)
        images = self._images.read(columns, column) if column else []
        if self._template:
            messages = self._template.fill(columns, bool(images))
        else:
            messages = messages_in(value_at(columns, self._prompt), self._prompt, bool(images))
        messages = self._images.placed(messages, len(images))
        answer = answer_in(value_at(columns, self._answer), self._answer, is_solution=self._is_solution)
        tools = _tools_in(columns[self._tools]) if self._tools in columns else None
        return Example(
            messages, tools, answer, str(columns.get(self._source) or ""), self._others(columns, column), images
        )

    def _others(self, columns: Columns, images: str | None) -> Columns:
        others = {}
        for name in sorted(columns.keys() - self._taken - {images}):
            value = columns[name]
            others[name] = unpacked(value) if type(value) is str and name in _RECORDS else value
        return others

    def unused_text(self) -> list[str]:
        """Some sets split a problem over several columns, and half of it would be trained on unnoticed."""
        used = {name.partition(".")[0].strip().lower() for name in (*self._in_prompt, self._answer, self._tools)}
        names = dict.fromkeys(name for columns in self._sample for name in columns)
        return [
            name
            for name in names
            if name.strip().lower() not in used | _NEVER_PROMPT
            and (
                name.lower() in _CHOICES
                or 4 * sum(_is_text(row.get(name)) for row in self._sample) >= len(self._sample)
            )
        ]

    def _template_columns(self, template: PromptTemplate, place: str) -> list[str]:
        found = {name: find_columns(self._sample, name) for name in template.columns}
        unknown = [name for name, own in found.items() if not own and not any(name in row for row in self._sample)]
        if unknown or not found:
            problem = f"uses `{unknown[0]}`, which is no column" if unknown else "uses no column"
            raise InputError(
                f"{place}: `prompt_template` {problem}. Write {{name}} for one of {listed(self._sample)}, "
                "and {{ or }} for a brace."
            )
        return [column for own in found.values() for column in own]


def _tools_in(value: Any) -> list[Any] | None:
    """Their descriptions, for the chat template. A column of that name may also hold something else."""
    tools = unpacked(value)
    return _without_nulls(tools) if isinstance(tools, list) and all(isinstance(each, dict) for each in tools) else None


def _is_text(value: Any) -> bool:
    """In Chinese and Japanese, no spaces part the words."""
    return isinstance(value, str) and (
        sum(map(str.isalpha, value.split())) >= _WORDS_OF_A_TEXT
        or sum(letter.isalpha() and not letter.isascii() for letter in value) >= _LETTERS_OF_A_TEXT
    )


def _without_nulls(value: Any) -> Any:
    """Parquet gives each tool the parameters of all."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
