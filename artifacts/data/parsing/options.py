"""The options of a multiple-choice row, as lines of its prompt. Rows may have any number of them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from reprise.artifacts.data.parsing.answers import is_blank
from reprise.artifacts.data.parsing.columns import BrokenRow, Columns, find_columns, unpacked, value_at
from reprise.artifacts.errors import InputError

OPTION_LISTS = ("options", "choices", "endings")
_LETTERED = re.compile(r"(?:(?:option|choice)[_ ]?)?([a-j])", re.IGNORECASE)
_AFTER_A_LABEL = r"[.):\u3001\uff09\uff0e\uff1a]"
_AROUND_LETTERS = re.compile(r"\W|\band\b")

Option = tuple[str, str]
"""Its label, which is empty unless the row has one, and its text."""


class Options:
    """Reads the options of one file's rows, from a column of lists or from one column for each letter."""

    def __init__(
        self, columns: Sequence[str], sample: Sequence[Columns], answer: str, first: str | None, place: str
    ) -> None:
        self.columns = columns
        self._first = first or self._first_label(sample, answer, place)

    def lines(self, row: Columns) -> str:
        options = self._options(row)
        count = len(options)
        if self._first == "A" and count <= len(ascii_uppercase):
            usual = list(ascii_uppercase[:count])
        else:
            usual = [str(number + (self._first != "0")) for number in range(count)]
        labelled = [(own or label, text) for (own, text), label in zip(options, usual, strict=True)]
        if all(re.match(rf"\(?{re.escape(label)}{_AFTER_A_LABEL}(?<!\d\.(?=\d))", text) for label, text in labelled):
            return "\n".join(text for _, text in labelled)
        return "\n".join(f"{label}. {text}" for label, text in labelled)

    def after(self, question: str, row: Columns) -> str:
        """The question followed by its options, unless it shows them already."""
        texts = [text for _, text in self._options(row)]
        has_labels = re.search(rf"(?<![A-Za-z\d])[Bb2]{_AFTER_A_LABEL}|(?<!\w)1{_AFTER_A_LABEL}\s", question)
        if not texts or (has_labels and all(text in question for text in texts)):
            return question
        return f"{question}\n{self.lines(row)}"

    def _options(self, row: Columns) -> list[Option]:
        if self.columns[1:]:
            return options_in({name[-1].upper(): row.get(name) for name in self.columns}) or []
        if (options := options_in(value_at(row, self.columns[0]))) is None:
            raise BrokenRow(f"`{self.columns[0]}` must be a list of options")
        return options

    def _first_label(self, sample: Sequence[Columns], answer: str, place: str) -> str:
        """`A`, `0` or `1`, so that the options are labelled the way that the answers name them."""
        rows = []
        for row in sample if answer else ():
            with suppress(BrokenRow):
                if (
                    (options := self._options(row))
                    and not options[0][0]
                    and (gold := value_at(row, answer)) not in (None, "")
                ):
                    rows.append((str(gold).strip(), [text for _, text in options]))
        if all(gold in texts for gold, texts in rows):
            return "A"
        if not all(gold in map(str, range(len(texts) + 1)) for gold, texts in rows):
            return "A"
        from_0, from_1 = any(gold == "0" for gold, _ in rows), any(gold == str(len(texts)) for gold, texts in rows)
        if from_0 == from_1:
            raise _unknown_start(place, answer, self.columns[0])
        return "0" if from_0 else "1"


def late_options(columns: Sequence[str], row: Columns, answer: str, first: str | None, place: str) -> Options:
    """For a row with options in a file whose first rows have none. One row cannot show how they are numbered."""
    options = None if first or columns[1:] or not answer else options_in(value_at(row, columns[0]))
    if options and not options[0][0] and str(value_at(row, answer)).strip() in map(str, range(len(options) + 1)):
        raise _unknown_start(place, answer, columns[0])
    return Options(columns, [], answer, first, place)


def _unknown_start(place: str, answer: str, column: str) -> InputError:
    return InputError(
        f"{place}: the first rows do not show whether `{answer}` counts `{column}` from 0 or from 1. "
        "Set `first_option` to that number, beside `path`."
    )


def may_hold_options(name: str) -> bool:
    return name.strip().lower() in OPTION_LISTS or bool(_LETTERED.fullmatch(name))


def option_columns(sample: Sequence[Columns], answer: str) -> list[str]:
    """A list of a usual name, or else columns whose letters the answers are. Empty if there are none."""
    for name in (column for usual in OPTION_LISTS for column in find_columns(sample, usual)):
        if has_options(sample, name):
            return [name]
    names = {found[1].upper(): name for row in sample for name in row if (found := _LETTERED.fullmatch(name))}
    # An answer may pick several, and a stray one must not take the options from all rows.
    golds = [set(_AROUND_LETTERS.sub("", str(value_at(row, answer) or "")).upper()) for row in sample]
    picks = [gold <= names.keys() for gold in golds if gold]
    is_picked = len(names) > 1 and 2 * sum(picks) > len(picks)
    return [names[letter] for letter in sorted(names)] if is_picked else []


def has_options(sample: Sequence[Columns], name: str) -> bool:
    return any(len(options_in(value_at(row, name)) or ()) > 1 for row in sample)


def options_in(value: Any) -> list[Option] | None:
    """None if the cell is something else. Records are as in ARC, CommonsenseQA and MedQA."""
    value = unpacked(value, any_list=True)
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        texts, labels = value["text"], value.get("label")
        pairs = list(zip(labels if isinstance(labels, list) else [""] * len(texts), texts, strict=False))
    elif isinstance(value, dict) and all(len(str(label)) == 1 for label in value):
        pairs = [(label, text) for label, text in sorted(value.items()) if text not in (None, "")]
    elif isinstance(value, list):
        pairs = [_pair(each) if isinstance(each, dict) else ("", each) for each in value]
    else:
        return [] if value in (None, "") else None
    while pairs and is_blank(pairs[-1][1]):  # padding
        pairs.pop()
    if not all(isinstance(text, str | int | float) for _, text in pairs):
        return None
    return [(str(label), str(text).strip()) for label, text in pairs]


def _pair(record: dict[str, Any]) -> tuple[Any, Any]:
    label = record.get("label", record.get("key"))
    return label, record if label is None else record.get("text", record.get("value", record))
