"""Runs a user's agent. This is a script for the agent's own Python, so it imports only the standard library.

The host imports the agent once, and forks a worker whenever the job sends it a socket, which spares every worker the
seconds that an agent's libraries take to import. A worker has a key of its own, runs one episode at a time, and leads a
process group, so that the job can end it with all that it started. Messages are lines of JSON.
"""

from __future__ import annotations

import asyncio
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import IO, Any

PARAMETERS = ("row", "messages", "base_url", "api_key", "model")
KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
ORIGIN = "origin.txt"
"""Beside a stage's copy of an agent's source: the folder that it was copied from."""
_LAST_BYTES = 1 << 16


class AgentError(Exception):
    """Its text needs no traceback."""


class CopyLoader(importlib.machinery.SourceFileLoader):
    """Runs the copy of a module as if it lay in its original place, so that it finds the files that are beside that."""

    copy: str

    def get_code(self, fullname: str) -> CodeType:
        return compile(Path(self.copy).read_bytes(), self.path, "exec", dont_inherit=True)


class CopyFinder:
    def __init__(self, copies: dict[str, tuple[str, str]]) -> None:
        """By the name of each module: its original file, and its copy."""
        self._copies = copies

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self._copies:
            return None
        original, copy = self._copies[name]
        loader = CopyLoader(name, original)
        loader.copy = copy
        return importlib.util.spec_from_file_location(name, original, loader=loader)


def load(settings: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    """The agent, as a function of all `PARAMETERS`."""
    if settings["command"]:
        return lambda task: run_command(settings["command"], task)
    function: Any = getattr(importlib.import_module(settings["module"]), settings["name"], None)
    if not callable(function):
        raise AgentError(f"has no function `{settings['name']}` in `{settings['module']}`. Check the name")
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    names = [name for name in PARAMETERS if takes_all or any(each.name == name for each in parameters)]
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise AgentError(f"may take only {', '.join(PARAMETERS)}, by name: {error}") from None
    return lambda task: function(**{name: task[name] for name in names})


def run_command(command: list[str], task: dict[str, Any]) -> Any:
    """Files and not pipes, which a process that the command leaves behind would hold open."""
    with tempfile.TemporaryFile() as row, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        row.write(json.dumps(task["row"]).encode() + b"\n")
        row.seek(0)
        if code := subprocess.call(command, stdin=row, stdout=output, stderr=errors):
            lines = last_lines(errors) or last_lines(output) or ["it printed nothing"]
            print(*lines, sep="\n", file=sys.stderr)
            errors_named = [line for line in lines if re.search("error|exception", line, re.IGNORECASE)]
            # Node's last line is its version, and Java's a frame.
            cause = next((line for line in reversed(errors_named) if not line[0].isspace()), lines[-1])
            raise AgentError(f"ended with code {code}: {cause}")
        with suppress(ValueError, IndexError):
            result = json.loads(last_lines(output)[-1])
            if isinstance(result, dict) and result.keys() & {"reward", "score", "response"}:
                return result
        return None


def last_lines(file: IO[bytes]) -> list[str]:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_BYTES))
    return [line for line in file.read().decode(errors="replace").split("\n") if line.strip()]


def described(error: BaseException) -> str:
    if isinstance(error, AgentError):
        return str(error)
    traceback.print_exception(type(error), error, error.__traceback__)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"


def plain(value: Any) -> Any:
    """For what JSON lacks. An object must not become a string, which would be graded as the response."""
    with suppress(Exception):  # NumPy's and torch's scalars, Decimal and Fraction
        if hasattr(value, "__float__"):
            return float(value)
    return {"object of the type": type(value).__name__}


def send(channel: socket.socket, **message: Any) -> None:
    channel.sendall(json.dumps(message, default=plain).encode() + b"\n")


def has_busy_thread(own: set[str]) -> bool:
    """Libraries keep daemon threads for their own ends, and a pool's threads wait in `_worker`. Neither counts."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and (frame := frames.get(thread.ident or 0)):
            modules = {each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)}
            if own & set(map(package_of, modules)) or not (thread.daemon or frame.f_code.co_name == "_worker"):
                return True
    return False


def still_has(loop: asyncio.AbstractEventLoop) -> bool:
    """Not after `asyncio.run`, whose closed loop would break an async client that the agent keeps."""
    with suppress(RuntimeError):
        return asyncio.get_event_loop() is loop and not loop.is_closed()
    return False


def has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return True
    return False


def work(channel: socket.socket, key: str, settings: dict[str, Any], own: set[str]) -> None:
    os.setsid()
    channel.setblocking(True)  # whatever the agent has given `socket.setdefaulttimeout`
    os.environ.update(dict.fromkeys(KEY_VARIABLES, key))
    send(channel, pid=os.getpid())
    # One loop for all episodes, so that the agent can keep an async client.
    loop, agent = asyncio.new_event_loop(), None
    asyncio.set_event_loop(loop)
    for line in channel.makefile("rb"):
        try:
            agent = agent or load(settings)
            result = agent(json.loads(line))
            if inspect.isawaitable(result):
                result = loop.run_until_complete(result)
            is_clean = still_has(loop) and not (asyncio.all_tasks(loop) or has_busy_thread(own))
            send(channel, result=result, is_clean=is_clean, has_children=has_children())
        except BaseException as error:
            send(channel, error=described(error), has_children=has_children())


def package_of(module: str) -> str:
    return module.partition(".")[0]


def packages_of_source(modules: set[str]) -> set[str]:
    """Those that are all Python and are no library, such as a team's own package that is installed as editable."""
    files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in modules}
    standard = sysconfig.get_path("stdlib")
    found, libraries = set(), set()
    for name, file in files.items():
        if isinstance(file, str):
            found.add(package_of(name))
            if not file.endswith(".py") or file.startswith(standard) or "-packages/" in file:
                libraries.add(package_of(name))
    return found - libraries


def host(control: socket.socket, settings: dict[str, Any]) -> None:
    modules, variables = set(sys.modules), dict(os.environ)
    try:
        load(settings)
    except BaseException as error:
        return send(control, error=described(error))
    # Each worker imports the agent's own modules again, so that a client which they make has that worker's key.
    own = packages_of_source(sys.modules.keys() - modules) | set(map(package_of, settings["own_modules"]))
    for name in [name for name in sys.modules if package_of(name) in own]:
        del sys.modules[name]
    send(control, variables=dict(os.environ.items() - variables.items()))
    workers: set[int] = set()
    try:
        while (received := socket.recv_fds(control, settings["key_length"], 1))[0]:
            key, (descriptor,), *_ = received
            workers = {pid for pid in workers if not os.waitpid(pid, os.WNOHANG)[0]}
            with socket.socket(fileno=descriptor) as channel:
                if pid := os.fork():
                    workers.add(pid)
                    continue
                try:
                    control.close()
                    work(channel, key.decode(), settings, own)
                finally:
                    os._exit(0)
    finally:  # the job has ended, or has been killed
        for pid in workers:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def main() -> None:
    settings = json.loads(sys.argv.pop())
    sys.dont_write_bytecode = True  # the agent's copy is among the stage's outputs, and must stay as it is
    sys.path[:] = [*settings["path"], *(each for each in sys.path if each != str(Path(__file__).resolve().parent))]
    sys.meta_path.insert(0, CopyFinder(settings["copies"]))
    with suppress(ConnectionError):
        host(socket.socket(fileno=settings["control"]), settings)
    os.killpg(0, signal.SIGKILL)  # with the threads and the processes that importing the agent has started


if __name__ == "__main__":
    main()
