"""Runs a command until it ends, its lease lapses or SIGTERM comes. Then ends all that the command started.

Usage: python -m reprise.engines.keeper LEASE GRACE_SECONDS COMMAND...
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from reprise.engines.leases import KEEPER_PATIENCE_SECONDS, Lease
from reprise.engines.processes import end_processes

_PR_SET_CHILD_SUBREAPER = 36


def keep(lease: Lease, grace: float, command: list[str]) -> None:
    # Orphans become this process's children. Several of Ray's outlive the head that started them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    child = subprocess.Popen(command)
    last_wanted = time.monotonic()
    while child.poll() is None and not stop.is_set() and time.monotonic() - last_wanted <= grace:
        time.sleep(0.2)
        if lease.is_wanted():
            last_wanted = time.monotonic()
    lease.note_lapse(os.getpid())
    end_processes(psutil.Process().children(), KEEPER_PATIENCE_SECONDS)
    end_processes(psutil.Process().children(), patience=0)
    lease.forget_lapse(os.getpid())


if __name__ == "__main__":
    keep(Lease(Path(sys.argv[1])), float(sys.argv[2]), sys.argv[3:])
