"""Gives each episode a thread, an event loop and standard streams of its own.

With the thread, a tool that blocks holds up no other episode. The streams are for tools that run Python and catch its
output by setting `sys.stdout`: all threads share that, so two such tools would read each other's output.
"""

import asyncio
import ctypes
import resource
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

_NAMES = ("stdin", "stdout", "stderr")
_OF_THE_JOB: dict[str, Any] = {}
_OF_THE_EPISODE: ContextVar[dict[str, Any]] = ContextVar("streams")
T = TypeVar("T")
_SECONDS_TO_CLEAN_UP = 5.0


class JobLoop:
    """Lets an episode's thread run work on the rollout worker's event loop, on which this must be made."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()  # a call that was cancelled may still be ending
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    async def call(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._is_closed:
            raise asyncio.CancelledError
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._run(work), self._loop))

    def close(self) -> None:
        """A thread that has been given up may wake later, and must then change nothing."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._is_closed or not (task := asyncio.current_task()):
            raise asyncio.CancelledError
        self._tasks.add(task)
        try:
            async with self._lock:
                return await work()
        finally:
            self._tasks.remove(task)


def allow_many_loops() -> None:
    """Raises the limit on open files: each event loop takes three, and the limit may be 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def in_own_thread(work: Callable[[], Awaitable[T]]) -> T:
    """Cancelling this cancels the work, and does not wait for it."""
    _allow_separate_streams()
    # Made here, so that running out of file descriptors is the caller's error.
    own_loop, ended = asyncio.new_event_loop(), Future[T]()
    ended.set_running_or_notify_cancel()

    async def report() -> None:
        _OF_THE_EPISODE.set({})  # for this task, and for all that it starts
        try:
            ended.set_result(await work())
        except BaseException as error:
            ended.set_exception(error if isinstance(error, Exception) else RuntimeError(f"it raised {error!r}"))

    task = own_loop.create_task(report())
    thread = threading.Thread(target=_run_and_close, args=(own_loop, task), daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(ended)
    except asyncio.CancelledError:
        with suppress(RuntimeError):  # it has just ended, and closed its loop
            own_loop.call_soon_threadsafe(task.cancel)
        asyncio.get_running_loop().call_later(_SECONDS_TO_CLEAN_UP, _interrupt, thread, ended)
        raise


def _run_and_close(loop: asyncio.AbstractEventLoop, task: "asyncio.Task[None]") -> None:
    """As `asyncio.run`, which would wait for a tool that hangs in `asyncio.to_thread`."""
    asyncio.set_event_loop(loop)
    try:
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        for other in (others := asyncio.all_tasks(loop)):
            other.cancel()
        loop.run_until_complete(asyncio.gather(*others, loop.shutdown_asyncgens(), return_exceptions=True))
    finally:
        loop.close()


def _interrupt(thread: threading.Thread, ended: "Future[Any]") -> None:
    """An endless loop would take the interpreter's time from all others for the rest of the job."""
    if thread.is_alive() and thread.ident and not ended.done():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


def _allow_separate_streams() -> None:
    """Call it before any episode starts."""
    if not _OF_THE_JOB:
        _OF_THE_JOB.update({name: getattr(sys, name) for name in _NAMES})
        # `print` and `input` look in the module's dictionary, and an assignment goes through its class.
        vars(sys).update({name: _Current(name) for name in _NAMES})
        sys.__class__ = type("module", (ModuleType,), {name: _redirectable(name) for name in _NAMES})


def _stream(name: str) -> Any:
    return _OF_THE_EPISODE.get({}).get(name, _OF_THE_JOB[name])


def _redirectable(name: str) -> property:
    original = _OF_THE_JOB[name]

    def redirect(_: ModuleType, stream: Any) -> None:
        # `mock.patch` puts back what it found in the dictionary.
        _OF_THE_EPISODE.get(_OF_THE_JOB)[name] = original if isinstance(stream, _Current) else stream

    return property(lambda _: _stream(name), redirect)


class _Current:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(_stream(self._name), attribute)
