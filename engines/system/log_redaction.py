"""Hides secrets in all that a process and its children write, on the machine that has those secrets.

A flow cannot do that for a job, whose node may have variables that the flow never sees.
"""

import atexit
import os
import signal
import subprocess
import sys
from contextlib import suppress

from reprise.artifacts.redaction import without_secrets

_OUTPUTS = (1, 2)
_LONGEST_LINE = 1 << 20
_SECONDS_TO_FINISH = 2


def hide_secrets_in_output() -> None:
    """Both streams then go where standard output went, through a process that ends when their last writer has."""
    command = [sys.executable, "-m", __name__]
    # In a session of its own, so that it still writes the last words of a group that is killed.
    copier = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert copier.stdin
    log = os.dup(1)
    _redirect(copier.stdin.fileno())
    copier.stdin.close()

    @atexit.register
    def finish() -> None:
        _redirect(log)
        with suppress(subprocess.TimeoutExpired):  # a child that lives on has the pipe open
            copier.wait(_SECONDS_TO_FINISH)


def _redirect(descriptor: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for output in _OUTPUTS:
        os.dup2(descriptor, output)


def _copy() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray sends it to every process of a job that it stops
    while line := sys.stdin.buffer.readline(_LONGEST_LINE):
        shown = without_secrets(line.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        with suppress(OSError):  # a full disk must not break the job's pipe
            os.write(1, shown)


if __name__ == "__main__":
    _copy()
