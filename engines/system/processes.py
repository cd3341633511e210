"""Child processes: started in a group of their own, and ended by id, never by name."""

import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from reprise.artifacts.errors import EngineError

LOOPBACK = "127.0.0.1"
GC_THRESHOLD = 50_000
"""For `gc.set_threshold`. Python's default costs seconds while large libraries are imported."""
FIXED_NAMES = "REPRISE_FIXED_VARIABLES"
"""Lists the variables that the recipe's `pool.environment` has set."""
# A Python exception, the `error:` of a command with the indented causes under it, or a child's death.
_ERROR = re.compile(
    r"^(?:[\w.]*(?:Error|Exception)\b.*(?:\n +Value error, .*)?|(?:.*: )?error: .*(?:\n +\S.*)*|.* crashed .*)",
    re.MULTILINE,
)
_RECENT_LINES = 100
# The path of a socket may have 107 characters. Ray adds about 70 to its folder's, and vLLM 40.
_USABLE_TEMP_ROOT = re.compile(r"[\w/.-]{1,20}", re.ASCII)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class ProcessId(BaseModel):
    """A pid with its start time, since pids are used again."""

    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid=pid, started=_started(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_started(process) - self.started) < 0.005 and _is_alive(process):
                return process
        return None


def _started(process: psutil.Process) -> float:
    """Seconds since boot, which a change of the clock does not move."""
    return process.create_time() - psutil.boot_time()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def unless_fixed(variables: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the variables that the recipe has set, so that a process's own defaults do not replace them."""
    fixed = os.environ.get(FIXED_NAMES, "").split()
    return {name: value for name, value in variables.items() if name not in fixed}


def spawn(
    command: Sequence[str],
    log: Path,
    environment: Mapping[str, str],
    *,
    stdin: int = subprocess.DEVNULL,
    inherit: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Runs in the log's folder, so that no file of the user's can shadow a module or a setting."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=output,
            stderr=output,
            env=environment,
            cwd=log.parent,
            pass_fds=inherit,
            start_new_session=True,
        )


def run_to_end(
    command: Sequence[str], log: Path, environment: Mapping[str, str], seconds: float, inherit: Sequence[int] = ()
) -> int:
    """Gives the exit code. The child does not outlive the call."""
    child = spawn(command, log, environment, inherit=inherit)
    process = ProcessId.of(child.pid)
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        raise EngineError(f"`{' '.join(command[:3])}` did not end in {seconds} s.", log) from None
    finally:
        if running := process.find():
            end_processes([running], patience=2)


def end_processes(processes: Sequence[psutil.Process], patience: float) -> None:
    """Asks them to end, then kills them and all that they started. Returns when the last has gone."""
    family = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
            process.terminate()
    _wait_for_exit(processes, patience)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    _wait_for_exit(family, 10)


def _wait_for_exit(processes: Sequence[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def wait_until_ready(name: str, ready: Callable[[], bool], process: ProcessId, log: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not ready():
        if process.find() is None:
            raise EngineError(f"{name} stopped while starting: {last_error(log)}", log)
        if time.monotonic() > deadline:
            raise EngineError(f"{name} was not ready after {seconds:.0f} s.", log)
        time.sleep(0.25)


def last_error(log: Path) -> str:
    """The last error near the end of a log, or else its last line."""
    lines = _recent_lines(log)
    return " ".join((_ERROR.findall("\n".join(lines)) or lines)[-1].split())


def last_line(log: Path) -> str:
    return _recent_lines(log)[-1]


def _recent_lines(log: Path) -> list[str]:
    text = ""
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 65536))
        text = _COLOUR.sub("", file.read().decode(errors="replace"))
    return text.strip().splitlines()[-_RECENT_LINES:] or ["it wrote nothing"]


def folder_for_sockets(prefix: str) -> Path:
    root = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix=prefix, dir=root if _USABLE_TEMP_ROOT.fullmatch(root) else "/tmp"))


@contextmanager
def reserved_ports(count: int, host: str = LOOPBACK) -> Iterator[list[int]]:
    """Free ports that a server can bind by number, and that the kernel gives to nobody else while it starts."""
    with ExitStack() as held:
        holders = [held.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((host, 0))
        yield [holder.getsockname()[1] for holder in holders]
