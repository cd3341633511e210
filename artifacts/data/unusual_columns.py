"""The prompt and the answer of a file whose columns have no usual names, where they leave no doubt."""

import re
import shlex
from collections.abc import Collection, Sequence
from typing import Any

from reprise.artifacts.data.columns import PANDAS_INDEX, Columns, find_columns, unpacked
from reprise.artifacts.data.options import OPTION_LISTS
from reprise.artifacts.data.rows import MOST_WORDS_OF_A_NAME
from reprise.artifacts.errors import InputError

_TEXTS = ("text", "sentence", "utterance")
_LABELS = ("intent", "category", "class", "sentiment")
_ROW_NUMBER = re.compile(r"(.*[_ ])?(id|idx|index|uid|uuid|no|nr|#)|row|unnamed: 0", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,/]+")
_MOST_WORDS_OF_A_LABEL = 5


def unusual_prompt(sample: Sequence[Columns], answers: Collection[str], place: str) -> str:
    """`answers` are the columns that are known to be none. Empty if it cannot be told among more than two."""
    names = _names(sample)
    answers = answers or _found(sample, _LABELS)
    if answers and len(texts := _found(sample, _TEXTS)) == 1:
        return texts[0]
    if len(names) != 2:
        return ""
    for name in names:
        if len(name.split()) > MOST_WORDS_OF_A_NAME or name in (row.get(name) for row in sample):
            raise InputError(f"{place}: the file seems to have no header. Add a first line, such as prompt,answer.")
    first, second = names
    clear = [
        prompt
        for prompt, answer in (names, names[::-1])
        if _is_text(sample, prompt)
        and prompt.lower() not in OPTION_LISTS
        and (answer in answers if answers else _answers(sample, answer, prompt))
    ]
    if len(clear) == 1:
        return clear[0]
    raise InputError(
        f"{place}: either of `{first}` and `{second}` could be the prompt. If it is `{first}`, add "
        f"{_setting('prompt_column', first)} {_setting('answer_column', second)} to the command, and else swap the "
        "two names. In a recipe, those keys stand beside `path`."
    )


def unusual_answer(sample: Sequence[Columns], prompts: Sequence[str]) -> str:
    """Empty if it cannot be told."""
    if len(labels := [name for name in _found(sample, _LABELS) if name not in prompts]) == 1 and any(
        name.lower() in _TEXTS for name in prompts
    ):
        return labels[0]
    names = _names(sample)
    others = [name for name in names if name not in prompts]
    if len(names) != 2 or len(others) != 1:
        return ""
    if any(
        isinstance(cell, list) and not any(isinstance(each, dict) for each in cell)
        for cell in _cells(sample, others[0])
    ):
        return ""  # options, rules or tags as soon as right answers
    (prompt,) = set(names) - set(others)
    return others[0] if labels or _answers(sample, others[0], prompt) else ""


def could_be_answers(sample: Sequence[Columns], prompts: Sequence[str]) -> bool:
    """Whether any other column has text or numbers."""
    others = (name for name in _names(sample) if name not in (*prompts, "data_source"))
    return any(not isinstance(cell, list | dict) for name in others for cell in _cells(sample, name))


def _setting(key: str, column: str) -> str:
    return shlex.quote(f"{key}={column}")


def _found(sample: Sequence[Columns], names: Sequence[str]) -> list[str]:
    return [column for name in names for column in find_columns(sample, name)]


def _names(sample: Sequence[Columns]) -> list[str]:
    names = dict.fromkeys(name for row in sample for name in row)
    return [name for name in names if name != PANDAS_INDEX and not _ROW_NUMBER.fullmatch(name)]


def _cells(sample: Sequence[Columns], name: str) -> list[Any]:
    return [unpacked(row[name]) for row in sample if row.get(name) not in (None, "")]


def _is_text(sample: Sequence[Columns], name: str) -> bool:
    cells = _cells(sample, name)
    return 2 * sum(isinstance(cell, str) and not _NUMBER.fullmatch(cell) for cell in cells) > len(cells)


def _answers(sample: Sequence[Columns], answer: str, prompt: str) -> bool:
    """Numbers and records do, and so do short texts that repeat where the prompts do not."""
    cells, prompts = list(map(str, _cells(sample, answer))), list(map(str, _cells(sample, prompt)))
    if not cells or not _is_text(sample, answer):
        return bool(cells)
    is_short = all(len(cell.split()) <= _MOST_WORDS_OF_A_LABEL for cell in cells)
    return is_short and 4 * len(set(cells)) <= 3 * len(set(prompts)) and sum(map(len, cells)) < sum(map(len, prompts))
