"""Finding a row's columns: by name in any letter case, with dots to reach inside one."""

import ast
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

from reprise.artifacts.data.readers.json_rows import DECODER
from reprise.artifacts.data.readers.rows import is_too_deep
from reprise.artifacts.errors import InputError

Columns = dict[str, Any]

USUAL_NAMES = {
    "prompt": ("prompt", "question", "problem", "input", "instruction", "query", "messages"),
    "answer": ("answer", "target", "label", "ground_truth", "final_answer", "reward_model.ground_truth"),
    "response": ("response", "completion", "output", "solution"),
}
SOLUTION = "solution"
OTHER_ANSWERS = ("answers", "golden_answers", SOLUTION)
"""The answer's column only where there is no other, as in SQuAD and MATH."""
CONVERSATIONS = ("messages", "conversations", "conversation")
KNOWN_NAMES = frozenset(chain(*USUAL_NAMES.values(), CONVERSATIONS, ("reward_model", "text", "intent", "category")))
PANDAS_INDEX = "__index_level_0__"

_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
# NumPy writes no commas between a list's texts, and Python would join them into one.
_NUMPY_GAP = re.compile(r"""(?<=[^\\,\[\s]['"])\s+(?=['"])""")
_WORDS_OF_A_TEXT = 5
_LETTERS_OF_A_TEXT = 15
# Python's parser takes about a kilobyte of memory for each item.
_MOST_PYTHON_ITEMS = 100_000


class BrokenRow(Exception):
    """A row cannot be used. The message says why."""


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def unpacked(value: Any, *, any_list: bool = False) -> Any:
    """Parses a cell in which a record or a list of records was saved, as JSON or by pandas. Other values stay.

    `any_list` also parses lists of plain values. That is not the default, since `[1, 2]` may be an interval.
    """
    if not isinstance(value, str):
        return value
    is_structure = _STRUCTURE.match(value)
    if not (is_structure or (any_list and value.lstrip().startswith("["))):
        return value
    text = value.strip()
    try:
        parsed = DECODER.decode(text)
    except (ValueError, RecursionError):
        text = text if is_structure else _NUMPY_GAP.sub(", ", text)
        try:
            parsed = ast.literal_eval(text) if text.count(",") < _MOST_PYTHON_ITEMS else value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value
    return value if is_too_deep(parsed) else parsed


def without_nulls(value: Any) -> Any:
    """Drops null fields, since Parquet gives each record of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def value_at(columns: Any, name: str) -> Any:
    """The value under a name, whose dots reach into records and lists. None if it is missing."""
    if not isinstance(columns, dict):
        first, _, rest = name.partition(".")
        if not (isinstance(columns, list) and first.isdecimal() and int(first) < len(columns)):
            return None
        return value_at(columns[int(first)], rest) if rest else columns[int(first)]
    if name in columns:
        return columns[name]
    first, _, rest = name.partition(".")
    if first in columns:
        return value_at(unpacked(columns[first]), rest)
    for key in spellings(columns, name):
        return columns[key]
    for key in spellings(columns, first):
        return value_at(unpacked(columns[key]), rest)
    return None


def spellings(columns: Columns, name: str) -> list[str]:
    plain = _plain(name)
    return [key for key in columns if _plain(str(key)) == plain]


def find_columns(sample: Sequence[Columns], name: str) -> list[str]:
    """The columns that a name could mean, as the rows spell them. One that is always empty does not count."""
    filled = [columns for columns in sample if value_at(columns, name) not in (None, "")]
    return max((spellings(columns, name) or [name] for columns in filled), key=len, default=[])


def column_called(sample: Sequence[Columns], name: str) -> str:
    """The column's name as the rows spell it, or empty if they do not have it."""
    return next(iter(find_columns(sample, name)), name if name in sample[0] else "")


def has_text(sample: Sequence[Columns], name: str) -> bool:
    return 4 * sum(is_text(row.get(name)) for row in sample) >= len(sample)


def is_text(value: Any) -> bool:
    """Whether it is prose. Non-ASCII letters are counted too, since Chinese and Japanese have no spaces."""
    return isinstance(value, str) and (
        sum(map(str.isalpha, value.split())) >= _WORDS_OF_A_TEXT
        or sum(letter.isalpha() and not letter.isascii() for letter in value) >= _LETTERS_OF_A_TEXT
    )


def find_role(sample: Sequence[Columns], role: str, named: str | None, place: str) -> str:
    """The one column for the prompt, answer or response: the one that the user has `named`, or one of a usual name."""
    if named and any(named in columns for columns in sample):
        return named
    candidates = [named] if named else USUAL_NAMES[role]
    found = [column for name in candidates for column in find_columns(sample, name)]
    if role == "answer" and not found and not named:
        found = next(filter(None, (find_columns(sample, name) for name in OTHER_ANSWERS)), [])
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"{' and '.join(found)} could each be the {role}"
    elif empty := [key for name in candidates for key in spellings(sample[0], name)]:
        problem = f"`{empty[0]}` is empty in the first {len(sample)} rows, so they have no {role}"
    else:
        problem = f"no {role} under {', '.join(candidates)}; the columns are {listed(sample)}"
    raise InputError(f"{place}: {problem}. Name the column with `{role}_column`, beside `path`.")


def listed(sample: Sequence[Columns]) -> str:
    return ", ".join(dict.fromkeys(name[:60] for columns in sample for name in columns)) or "none"
