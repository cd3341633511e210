"""The job's side of host.py: starts the host in the agent's environment, and keeps workers for further episodes."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.atomic import read_text
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.recipe.sections.rollout import Agent
from reprise.artifacts.redaction import hide_values, is_secret
from reprise.engines.agents import host
from reprise.engines.rewards.base import readable
from reprise.engines.system.access import new_key

_LONGEST_MESSAGE = 64 << 20
_SECONDS_TO_END = 5
_OPENAI_URLS, _ANTHROPIC_URL = ("OPENAI_BASE_URL", "OPENAI_API_BASE"), "ANTHROPIC_BASE_URL"


class _Channel:
    """Lines of JSON over a socket. Raises EOFError or ConnectionError once the other process has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, own_end: socket.socket) -> "_Channel":
        return cls(*await asyncio.open_unix_connection(sock=own_end, limit=_LONGEST_MESSAGE))

    def send(self, message: dict[str, Any]) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any]:
        return json.loads(await self._reader.readuntil())

    def close(self) -> None:
        self._writer.close()


class Worker:
    def __init__(self, key: str, channel: _Channel, pid: int) -> None:
        self.key = key
        self.is_reusable = False
        self._channel = channel
        self._pid = pid
        self._may_have_children = True

    async def run(self, task: dict[str, Any]) -> dict[str, Any]:
        """Gives the agent's `result`, or an `error`."""
        self.is_reusable, self._may_have_children = False, True
        try:
            self._channel.send(task)
            outcome = await self._channel.receive()
        except (EOFError, ConnectionError):
            return {"error": "ended its process, or was killed"}
        except asyncio.LimitOverrunError:
            return {"error": f"returned more than {_LONGEST_MESSAGE >> 20} MiB"}
        self._may_have_children = outcome["has_children"]
        # A task, a thread or a process that went on would put its requests into the next episode.
        if outcome.get("is_clean") and not self._may_have_children:
            self.is_reusable = not any(map(self._is_in_its_group, psutil.pids()))
        return outcome

    def kill(self) -> None:
        started = []  # some may have a process group of their own, as MCP's servers do
        if self._may_have_children:  # the search reads every process of the machine
            with suppress(psutil.NoSuchProcess):
                started = psutil.Process(self._pid).children(recursive=True)
        self._channel.close()
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        for process in started:
            with suppress(psutil.Error):
                process.kill()

    def _is_in_its_group(self, pid: int) -> bool:
        with suppress(OSError):
            return pid != self._pid and os.getpgid(pid) == self._pid
        return False


class AgentProcesses:
    def __init__(self, agent: Agent, url: str, start_seconds: float) -> None:
        self._agent = agent
        self._url = url
        self._start_seconds = start_seconds
        self._idle: list[Worker] = []
        self._starting = asyncio.Lock()

    async def __aenter__(self) -> "AgentProcesses":
        """Raises InputError if the agent cannot be loaded."""
        agent, (self._control, theirs) = self._agent, socket.socketpair()
        python = _program(agent.python, "python", agent) if agent.python else sys.executable
        settings = {"control": theirs.fileno(), "key_length": len(new_key()), **_what_to_load(agent)}
        with theirs:
            self._host = await asyncio.create_subprocess_exec(
                *(python, "-u", host.__file__, json.dumps(settings)),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=_directory(agent),
                env=_environment(agent, self._url),
                start_new_session=True,
            )
        try:
            await self._require_loaded()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in self._idle:
            worker.kill()
        self._control.close()  # the host then ends its other workers, and itself
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._host.wait(), _SECONDS_TO_END)
        with suppress(ProcessLookupError):
            os.killpg(self._host.pid, signal.SIGKILL)
        await self._host.wait()

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[Worker]:
        """One that fails or is given up is killed. So is a command's, with whatever that has left running."""
        worker = self._idle.pop() if self._idle else await self._fork()
        try:
            yield worker
        finally:
            if worker.is_reusable and not self._agent.command:
                self._idle.append(worker)
            else:
                worker.kill()

    async def _require_loaded(self) -> None:
        channel = await _Channel.over(self._control.dup())
        try:
            report = await asyncio.wait_for(channel.receive(), self._start_seconds)
            variables = report.get("variables", {})  # those that it has set, as from a .env file
            hide_values(value for name, value in variables.items() if is_secret(name, value))
            problem = report.get("error")
            for name in variables.keys() & {*_OPENAI_URLS, _ANTHROPIC_URL, *host.KEY_VARIABLES}:
                problem = (
                    f"overwrites {name}, so its requests would not reach the policy. "
                    "Use `os.environ.setdefault`, or `load_dotenv` without `override`"
                )
        except asyncio.TimeoutError:
            problem = f"took more than {self._start_seconds:g} s to import (`pool.timeout_seconds`)"
        except (EOFError, ConnectionError):
            problem = "ended its process while it was imported. It needs Python 3.9 or later"
        finally:
            channel.close()
        if problem:
            hint = " Set `rollout.agent.python` to a Python that has it." * problem.startswith("raised ModuleNotFound")
            raise InputError(f"Your agent {readable(problem)}.{hint}")

    async def _fork(self) -> Worker:
        key, (ours, theirs) = new_key(), socket.socketpair()
        channel = await _Channel.over(ours)
        try:
            async with self._starting:  # one at a time, or the socket's buffer could fill
                with theirs:
                    socket.send_fds(self._control, [key.encode()], [theirs.fileno()])
                return Worker(key, channel, (await channel.receive())["pid"])
        except (EOFError, ConnectionError):
            raise EngineError("The process that starts the agent has died, most likely for lack of memory.") from None


def _directory(agent: Agent) -> str | None:
    if agent.directory is None or Path(agent.directory).is_dir():
        return agent.directory
    if agent.command:
        raise InputError(f"The agent's folder, {agent.directory}, is not on the pool. Set `rollout.agent.directory`.")
    return None  # a function has been copied, so it runs without the recipe's folder


def _what_to_load(agent: Agent) -> dict[str, Any]:
    if not agent.function:
        _program(agent.command[0], "command", agent)
        return {"command": agent.command, "path": [], "copies": {}, "own_modules": []}
    function = UserFunction.parse(agent.function)
    root = function.root or Path()
    note = root / host.ORIGIN
    origin = Path(read_text(note)) if function.root and note.exists() else root
    copies = {
        file.removesuffix(".py").replace("/", ".").removesuffix(".__init__"): (str(origin / file), str(root / file))
        for file in function.sources
    }
    return {
        "command": None,
        "module": function.module,
        "name": function.name,
        "path": [str(origin), str(root)] if function.root else [],
        "copies": copies,
        "own_modules": [function.module, *copies],
    }


def _program(name: str, key: str, agent: Agent) -> str:
    if found := shutil.which(Path(agent.directory or "", name) if "/" in name else name):
        return str(found)
    raise InputError(f"Cannot run `{name}` on the pool. Fix `rollout.agent.{key}`, or install it there.")


def _environment(agent: Agent, url: str) -> dict[str, str]:
    """Without the job's own keys for OpenAI and Anthropic, and with nothing that would take requests elsewhere."""
    dropped = {"ANTHROPIC_AUTH_TOKEN"} | ({"PYTHONPATH", "VIRTUAL_ENV"} if agent.python or agent.command else set())
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # that SDK would send every transcript to OpenAI
        **{name: value for name, value in os.environ.items() if name not in dropped},
        **dict.fromkeys(_OPENAI_URLS, f"{url}/v1"),
        _ANTHROPIC_URL: url,
        **dict.fromkeys(host.KEY_VARIABLES, "only-within-an-episode"),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), direct),
    }
