"""Runs a user's agent. This is a script for the agent's own Python, so it imports only the standard library.

The host imports the agent once, and forks a worker whenever the job sends it a socket, which spares every worker the
seconds that an agent's libraries take to import. A worker has a key of its own, runs one episode at a time, and leads a
process group, so that the job can end it with all that it started. Messages are lines of JSON.
"""

from __future__ import annotations

import asyncio
import importlib
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

PARAMETERS = ("row", "messages", "base_url", "api_key", "model")
KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_LAST_BYTES = 1 << 16


class AgentError(Exception):
    """Its text needs no traceback."""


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
            raise AgentError(f"ended with code {code}: {lines[-1]}")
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
    """For what JSON lacks. NumPy's and torch's scalars have `item`."""
    return value.item() if getattr(value, "shape", None) == () else repr(value)


def send(channel: socket.socket, **message: Any) -> None:
    channel.sendall(json.dumps(message, default=plain).encode() + b"\n")


def work(channel: socket.socket, key: str, settings: dict[str, Any]) -> None:
    os.setsid()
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
            # A task that went on would put its requests into the next episode.
            send(channel, result=result, is_clean=not asyncio.all_tasks(loop))
        except BaseException as error:
            send(channel, error=described(error))


def forget_own_modules(settings: dict[str, Any]) -> None:
    """Each worker imports the agent's own modules again, so that a client which they make has that worker's key."""
    own = {name.partition(".")[0] for name in settings["own_modules"]}
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]


def host(control: socket.socket, settings: dict[str, Any]) -> None:
    try:
        load(settings)
    except BaseException as error:
        return send(control, error=described(error))
    forget_own_modules(settings)
    send(control)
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
                    work(channel, key.decode(), settings)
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
    host(socket.socket(fileno=settings["control"]), settings)
    os._exit(0)  # a thread of the agent's would keep the process


if __name__ == "__main__":
    main()
