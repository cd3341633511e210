"""`test`, `[ ]` and `[[ ]]`. None is an answer that only the machine where the script runs could give."""

import operator
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from reprise.flows.importing.shell.gaps import as_tested, first_gap, without_gaps

Truth = bool | None
_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OF_FILES = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir, "-r": os.path.exists}


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_holds(truths: Iterable[Truth]) -> Truth:
    found = set(truths)
    return True if True in found else None if None in found else False


def matches(text: str, pattern: str) -> Truth:
    text, pattern = as_tested(text), as_tested(pattern)
    return None if first_gap(text, pattern) and pattern != "*" else fnmatchcase(text, pattern)


def holds(words: Sequence[str], with_patterns: bool) -> Truth:
    words = [as_tested(word) for word in words]
    if sides := _sides(words, ("||", "-o")):
        return any_holds(holds(side, with_patterns) for side in sides)
    if sides := _sides(words, ("&&", "-a")):
        return negated(any_holds(negated(holds(side, with_patterns)) for side in sides))
    match words:
        case ["!", _, *_]:
            return negated(holds(words[1:], with_patterns))
        case ["(", *inner, ")"]:
            return holds(inner, with_patterns)
        case [text] | ["-n", text]:
            return True if without_gaps(text) else None if text else False
        case ["-z", text]:
            return negated(holds([text], with_patterns))
        case [test, path] if test in _OF_FILES:
            return _OF_FILES[test](path) or (None if path else False)  # what is not here may be on the cluster
        case [left, sign, right] if not first_gap(left, right):
            return _compared(left, sign, right, with_patterns)
    return None if words else False


def _sides(words: Sequence[str], joints: tuple[str, ...]) -> tuple[Sequence[str], ...]:
    for place, word in enumerate(words):
        if word in joints and place and words[:place].count("(") == words[:place].count(")"):
            return words[:place], words[place + 1 :]
    return ()


def _compared(left: str, sign: str, right: str, with_patterns: bool) -> Truth:
    if sign in ("=", "==", "!="):
        return (fnmatchcase(left, right) if with_patterns else left == right) == (sign != "!=")
    try:
        if sign == "=~" and "[:" not in right:
            return bool(re.search(right, left))
        return _OF_NUMBERS[sign](int(left), int(right))
    except (KeyError, ValueError, re.error):
        return None
