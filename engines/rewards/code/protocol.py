"""What a sandbox sends to the harness, and how it reads the harness's verdict."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from reprise.engines.rewards.code import harness
from reprise.engines.rewards.errors import GradingError

GRACE_SECONDS = 5
"""The harness keeps the time itself. A sandbox waits so much longer for it."""


def wall_seconds(program_seconds: float) -> float:
    """How long the harness waits for a program to get its time on a busy machine.

    With the grace, the default stays within the default of `reward.timeout_seconds`.
    """
    return 2 * program_seconds + 4


class Trial(NamedTuple):
    """One program with its tests."""

    settings: dict[str, Any]
    tests: list[Any]

    def as_input(self, **more_settings: object) -> str:
        documents = map(json.dumps, [self.settings | more_settings, *self.tests])  # ASCII, so a character is a byte
        return "".join(f"{len(each):{harness.LENGTH_BYTES}}{each}" for each in documents)


def harness_source() -> str:
    return Path(harness.__file__).read_text(encoding="utf-8")


def has_passed(output: str, exit_code: int | None, errors: str) -> bool:
    """Raises GradingError if the program was never tested.

    Once it has started, a missing verdict counts against the program, which may have stalled or ended the harness.
    """
    lines = output.splitlines()
    if lines and lines[-1].startswith(harness.ERROR):
        raise GradingError(f"The tests could not run: {lines[-1].removeprefix(harness.ERROR)}")
    if harness.STARTED not in lines:
        raise GradingError(f"The sandbox did not start: {errors.strip()[-300:] or f'exit code {exit_code}'}")
    return lines[-1] == harness.PASSED and exit_code == 0
