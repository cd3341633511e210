"""Waiting for several things at once within the asyncio of Python 3.10, and an event loop in a thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Changes:
    """A condition without a lock, so that plain functions can notify."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def until(self, find: Callable[[], T | None]) -> T:
        while not (found := find()):
            await self._next.wait()
        return found


class Activity:
    """Notices when no work has been under way for too long."""

    def __init__(self) -> None:
        self._under_way = 0
        self._changed = asyncio.Event()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._under_way += 1
        self._changed.set()
        try:
            yield
        finally:
            self._under_way -= 1
            self._changed.set()

    async def until_idle_for(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):
            while True:
                await asyncio.wait_for(self._changed.wait(), None if self._under_way else seconds)
                self._changed.clear()


class Background:
    """Tasks that live as long as a main one. The first to fail ends them all, with its error."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def run(self, main: Coroutine[Any, Any, T]) -> T:
        task = self.start(main)
        try:
            await first_of(task, self._failure)
            if self._failure.done():
                raise self._failure.result()
            return task.result()
        finally:
            while self._tasks:
                await _cancel(self._tasks)

    def _ended(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)


async def first_of(*futures: "asyncio.Future[Any]") -> None:
    """Returns when one is done, and cancels none."""
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """As `gather`, but when one fails, the others do not go on."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _cancel(tasks: "set[asyncio.Task[Any]]") -> None:
    for task in tasks:
        task.cancel()
    # Some libraries swallow a cancellation, so the caller repeats it. Until then, clean-up can run.
    await asyncio.wait(tasks, timeout=20)


class LoopThread:
    """An event loop in a thread, for callers that block, or that have a loop of their own, as a notebook does."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._work, name="reprise-serving", daemon=True).start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _work(self) -> None:
        self._loop.run_forever()
        self._loop.close()
