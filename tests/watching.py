"""Looks at the processes that the tests started, and at nothing else."""

import os
import socket
import sys
import time
from contextlib import suppress
from itertools import islice

import psutil

# Above the ports of Ray's workers, and below those that the kernel hands out, which anyone might get meanwhile.
_PORTS = iter(range(21000, 32768))
_CLAIMS = []


def free_ports(count):
    """For servers that start later. No other test gets them, in this process or another."""
    return list(islice(filter(_claim, _PORTS), count))


def _claim(port):
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0reprise-test-port-{port}")  # the kernel frees the name when this process ends
        with socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
    except OSError:
        claim.close()
        return False
    _CLAIMS.append(claim)
    return True


def _own_trackers():
    """Once a test has opened a pool of processes, these stay for as long as pytest does."""
    modules = ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker")
    return {sys.modules[name]._resource_tracker._pid for name in modules if name in sys.modules}


def descendants(root=None):
    alive, trackers = [], _own_trackers()
    for process in psutil.Process(root).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.pid not in trackers and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def with_command(text, root=None):
    found = []
    for process in descendants(root):
        with suppress(psutil.NoSuchProcess):
            if text in " ".join(process.cmdline()):
                found.append(process)
    return found


def train_drivers():
    return [each for each in with_command("reprise.engines.jobs.train") if each.name() == "python"]


def sessions():
    """Each server, pool and job has its own."""
    found = set()
    for process in descendants():
        with suppress(ProcessLookupError):
            found.add(os.getsid(process.pid))
    return found


def listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            addresses |= {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    return addresses


def eventually(condition, seconds=300, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(pause)
    return result
