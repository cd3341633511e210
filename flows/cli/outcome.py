from dataclasses import dataclass
from typing import Any

INTERRUPTED = 130


@dataclass(frozen=True)
class Outcome:
    """What a command has to say, in both forms."""

    data: dict[str, Any]
    text: str
    problem: str = ""
    exit_code: int = 0
