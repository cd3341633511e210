"""Runs rewards in worker processes, since only a process can be stopped whatever it does.

A plain function has its process to itself. An `async` one shares it from its first `await` on. If a shared process
is blocked or dies, nothing tells which call did that, so each of its calls is made again, alone.
"""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from reprise.artifacts.errors import EngineError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.worker import BEATS

# With -P, a file of the user's in the working directory cannot shadow a module.
_COMMAND = [sys.executable, *(["-P"] if sys.version_info >= (3, 11) else []), "-m", "reprise.engines.rewards.worker"]
# With fewer beats within a timeout, the process was blocked for much of it.
_FEWEST_BEATS = 0.8 * BEATS


def _future() -> asyncio.Future[Any]:
    return asyncio.get_running_loop().create_future()


@dataclass
class _Call:
    result: asyncio.Future[list[Grade] | str] = field(default_factory=_future)
    """The grades, or the error."""
    yielded: asyncio.Event = field(default_factory=asyncio.Event)
    """It waits or has ended, so its process can take the next."""
    has_shared: bool = False
    is_to_be_repeated: bool = False


class _Process:
    """After a timeout it takes no more calls, and ends with the last that it has. So nothing that hangs lives on."""

    def __init__(self, process: asyncio.subprocess.Process, seconds: float) -> None:
        self.calls: dict[int, _Call] = {}
        self.is_open = True
        self._process = process
        self._seconds = seconds
        self._numbers = count()
        self._beats = 0

    def send(self, value: object) -> None:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(value).encode() + b"\n")

    async def receive(self) -> object:
        assert self._process.stdout
        return json.loads(await self._process.stdout.readuntil())

    def call(self, keys: Sequence[str], submission: Submission) -> _Call:
        number = next(self._numbers)
        self.calls[number] = call = _Call()
        if len(self.calls) > 1:
            for each in self.calls.values():
                each.has_shared = True
        self.send([number, keys, submission])
        timer = asyncio.get_running_loop().call_later(self._seconds, self._time_out, number, self._beats)
        call.result.add_done_callback(lambda _: timer.cancel())
        return call

    async def relay(self) -> None:
        """Returns when the process has ended."""
        try:
            while True:
                match await self.receive():
                    case ["beat", _, _]:
                        self._beats += 1
                    case ["waiting", int(number), _] if number in self.calls:
                        self.calls[number].yielded.set()
                    case ["done", int(number), list(grades)] if number in self.calls:
                        self._end(number, [Grade(*each) for each in grades])
        except (EOFError, ConnectionError):
            pass
        finally:
            self.kill()
            await self.wait()

    def kill(self, error: str = "The reward's process died") -> None:
        self.is_open = False
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        calls, self.calls = self.calls, {}
        for call in calls.values():
            call.is_to_be_repeated = call.has_shared
            call.result.set_result(error)
            call.yielded.set()

    async def wait(self) -> None:
        # A child of the reward's, in a session of its own, could hold a pipe open for ever.
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._process.wait(), 5)

    def _time_out(self, number: int, beats_before: int) -> None:
        if number not in self.calls:
            return
        error = f"The reward took more than {self._seconds:g} s (`reward.timeout_seconds`)"
        self.is_open = False
        if self._beats - beats_before < _FEWEST_BEATS:
            self.kill(error)
        else:
            self._end(number, error)

    def _end(self, number: int, result: list[Grade] | str) -> None:
        call = self.calls.pop(number)
        call.result.set_result(result)
        call.yielded.set()
        if not (self.is_open or self.calls):
            self.kill()


class Workers:
    """Up to `reward.workers` processes take calls. One that times out or dies is replaced."""

    def __init__(self, reward: Reward, keys: Sequence[str], start_seconds: float) -> None:
        """`keys` are those of the parts that the processes load."""
        self._reward = reward
        self._keys = keys
        self._start_seconds = start_seconds
        self._room = asyncio.Semaphore(reward.at_a_time)
        self._relays: set[asyncio.Task[None]] = set()
        self._started: set[_Process] = set()
        # Last in, first out, so that a process starts only if the others are ever all busy.
        self._idle: asyncio.LifoQueue[_Process | None] = asyncio.LifoQueue()
        for _ in range(reward.workers):
            self._idle.put_nowait(None)

    async def start(self) -> None:
        """Starts the first process. It raises `EngineError` if the reward cannot be loaded."""
        self._idle.put_nowait(await self._opened(self._idle.get_nowait()))

    async def stop(self) -> None:
        for process in self._started:
            process.kill()
        await asyncio.gather(*(process.wait() for process in self._started))
        for relay in self._relays:
            relay.cancel()

    async def grade(self, keys: Sequence[str], submission: Submission) -> list[Grade]:
        """A grade for each of these parts."""
        async with self._room:
            call = await self._call(keys, submission, alone=False)
            if call.is_to_be_repeated:
                call = await self._call(keys, submission, alone=True)
        result = call.result.result()
        return [Grade(None, result)] * len(keys) if isinstance(result, str) else result

    async def _call(self, keys: Sequence[str], submission: Submission, alone: bool) -> _Call:
        process = await self._idle.get()
        try:
            if alone and process and process.calls:
                await asyncio.wait([each.result for each in process.calls.values()])
            process = await self._opened(process)
            call = process.call(keys, submission)
            try:
                await (asyncio.shield(call.result) if alone else call.yielded.wait())
            except asyncio.CancelledError:
                process.is_open = False  # it may still be busy
                raise
        finally:
            self._idle.put_nowait(process)
        await asyncio.shield(call.result)
        return call

    async def _opened(self, old: _Process | None) -> _Process:
        if old and old.is_open:
            return old
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(*_COMMAND, stdin=pipe, stdout=pipe, start_new_session=True)
        self._started.add(process := _Process(child, self._reward.timeout_seconds))
        process.send([self._reward.model_dump(mode="json"), self._keys])
        try:
            problem = await asyncio.wait_for(process.receive(), self._start_seconds)
        except asyncio.TimeoutError:
            problem = f"Importing the reward took more than {self._start_seconds:g} s (`pool.timeout_seconds`)."
        except (EOFError, ConnectionError):
            problem = "Importing the reward ended its process."
        if problem:
            process.kill()
            raise EngineError(str(problem))
        self._relays.add(relay := asyncio.create_task(process.relay()))
        relay.add_done_callback(self._relays.remove)
        relay.add_done_callback(lambda _: self._started.remove(process))
        return process
