"""Runs a command until it ends, its lease lapses or SIGTERM comes. Then ends all that the command started.

Usage: python -m reprise.engines.system.supervisor LEASE GRACE_SECONDS AFTER_EXIT COMMAND...
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from reprise.engines.system.leases import SUPERVISOR_GRACE_SECONDS, Lease
from reprise.engines.system.processes import end_processes

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_BEFORE_A_RESTART = 3


def supervise(lease: Lease, grace: float, after_exit: str, command: list[str]) -> None:
    # Orphans become this process's children. Several of Ray's outlive the head that started them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    child = subprocess.Popen(command)
    last_wanted = time.monotonic()
    while not stop.is_set() and time.monotonic() - last_wanted <= grace:
        time.sleep(0.2)
        _reap_orphans(child.pid)
        if (code := child.poll()) is not None:
            # One that fails by itself before its lease is pinned could not start, and somebody waits to hear that.
            if after_exit == "end" or not (lease.is_pinned() or code < 0):
                break
            if after_exit == "restart all":
                end_processes(psutil.Process().children(), SUPERVISOR_GRACE_SECONDS)
            print(f"It ended with code {code}, and is started again.", flush=True)
            if not stop.wait(_SECONDS_BEFORE_A_RESTART):
                child = subprocess.Popen(command)
        if lease.is_wanted():
            last_wanted = time.monotonic()
    lease.note_lapse(os.getpid())
    end_processes(psutil.Process().children(), SUPERVISOR_GRACE_SECONDS)
    end_processes(psutil.Process().children(), patience=0)
    lease.forget_lapse(os.getpid())


def _reap_orphans(child: int) -> None:
    with suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != child:
            os.waitpid(ended.si_pid, 0)


if __name__ == "__main__":
    supervise(Lease(Path(sys.argv[1])), float(sys.argv[2]), sys.argv[3], sys.argv[4:])
