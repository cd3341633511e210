"""The data sets that the shipped recipes name as `builtin:NAME`."""

from collections.abc import Callable
from typing import Any

from reprise.artifacts.data.readers import staff_directory, word_problems
from reprise.artifacts.errors import InputError

_SETS: dict[str, Callable[[str], list[dict[str, Any]]]] = {
    **dict.fromkeys((word_problems.TRAIN, word_problems.HELD_OUT), word_problems.word_problems),
    **dict.fromkeys(staff_directory.SETS, staff_directory.staff_directory),
}


def built_in_rows(name: str) -> list[dict[str, Any]]:
    if name not in _SETS:
        raise InputError(f"There is no data set {name}. The built-in ones are {', '.join(_SETS)}.")
    return _SETS[name](name)
