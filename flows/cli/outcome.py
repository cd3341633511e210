"""What a command returns."""

from dataclasses import dataclass
from typing import Any

INTERRUPTED = 130


@dataclass(frozen=True)
class Outcome:
    """`data` is printed with --json and `text` without it. `problem` goes to standard error."""

    data: dict[str, Any]
    text: str
    problem: str = ""
    exit_code: int = 0
