r"""Reading LaTeX's `\boxed{}` and `\fbox{}`, in a data set's worked solutions and in the model's responses."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_IN_A_RESPONSE = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${}]+))")
# This one also takes `\boxed \frac{1}{2}` whole. A change to it would change gold answers, and so stored digests.
_IN_A_SOLUTION = re.compile(r"\\(?:boxed|fbox)(?: *\{| +([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BETWEEN_PARTS = re.compile(r"[\s$,]*(?:(?:and|or)\b)?[\s$]*(?:\w *= *)?")


class Box(NamedTuple):
    content: str | None
    """None if its brace is never closed."""
    start: int
    end: int


def find_boxes(response: str) -> Iterator[Box]:
    """The outermost boxes, in order. One that is left open is the last."""
    position = 0
    while opening := _IN_A_RESPONSE.search(response, position):
        box = _box_at(opening)
        yield box
        position = box.end


def boxed_answer(solution: str) -> str | None:
    """The last box, joined with any that stand right before it as parts of one answer. None without a box."""
    parts: list[str] = []
    following = len(solution)
    for box in map(_box_at, reversed(list(_IN_A_SOLUTION.finditer(solution)))):
        if parts and not (box.end <= following and _BETWEEN_PARTS.fullmatch(solution, box.end, following)):
            break
        parts, following = [(box.content or "").strip(), *parts], box.start
    return ", ".join(parts) if parts else None


def _box_at(opening: re.Match[str]) -> Box:
    if opening[1]:
        return Box(opening[1], *opening.span())
    text, depth = opening.string, 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return Box(text[opening.end() : brace.start()], opening.start(), brace.end())
    return Box(None, opening.start(), len(text))
