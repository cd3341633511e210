"""Errors that users read. Their message names the cause and the fix, and no traceback is shown."""

from pathlib import Path

from reprise.artifacts.redaction import without_secrets


class RepriseError(Exception):
    """The base of every expected failure. `log` is the file that says more, if there is one."""

    exit_code = 1

    def __init__(self, message: str, log: Path | None = None) -> None:
        super().__init__(without_secrets(message))
        self.log = log


class InputError(RepriseError):
    """Something that the user gave is wrong, so trying again would not help."""

    exit_code = 2


class EngineError(RepriseError):
    """An engine, a build or a service failed. `log` has the rest of its output."""


class TransientError(EngineError):
    """A service did not respond, or was busy. The same call may work later."""
