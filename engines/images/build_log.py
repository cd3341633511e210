"""The log of a build: how it is kept free of credentials, and how the cause of a failure is found in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reprise.artifacts.errors import EngineError, TransientError
from reprise.artifacts.redaction import without_secrets
from reprise.engines.system.processes import last_error

BUILD_SECONDS = 6 * 3600
"""The time limit of one command. Kernels take hours to compile on a small machine."""
# BuildKit puts the step and the time before each line.
_STEP_PREFIX = re.compile(r"^#\d+ \d+\.\d+ ", re.MULTILINE)
# The error of the command that failed. The build tool's own last line only repeats the command.
_CAUSE = re.compile(
    r"^(?:(?:error|ERROR|fatal|E|curl): (?!failed to (?:solve|build): .*process )|\s*\u00d7 |[\w.]+Error: )"
    r".*(?:\n +\S.*)*",
    re.MULTILINE,
)
_NETWORK_FAULT = re.compile(
    r"timed out|(?:i/o|handshake) timeout|connection reset|temporary failure|too many requests|bad gateway"
    r"|service unavailable|gateway time-?out|returned error: (?:429|50[234])",
    re.IGNORECASE,
)


@contextmanager
def scrubbed(log: Path) -> Iterator[None]:
    """Starts an empty log, and removes secrets from it at the end. A build script may print an index's password."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    try:
        yield
    finally:
        log.write_text(without_secrets(log.read_text("utf-8", "replace")), "utf-8")


def build_error(problem: str, log: Path) -> EngineError:
    """The error for a failed build. It is transient, and so retried, if the cause is a network fault."""
    cause = _cause(log)
    return (TransientError if _NETWORK_FAULT.search(cause) else EngineError)(f"{problem}: {cause}", log)


def _cause(log: Path) -> str:
    text = _STEP_PREFIX.sub("", "\n".join(log.read_text("utf-8", "replace").splitlines()[-150:]))
    causes = _CAUSE.findall(text)
    return " ".join((causes[-1] if causes else last_error(log)).split())[:1000]
