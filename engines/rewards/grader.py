"""Grades responses in worker processes, since only a process can be stopped whatever it does."""

import asyncio
import json
import os
import re
import signal
import sys
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.system.concurrency import together

# With -P, a file of the user's in the working directory cannot shadow a module.
_COMMAND = [sys.executable, *(["-P"] if sys.version_info >= (3, 11) else []), "-m", "reprise.engines.rewards.worker"]
_WINDOW = 1000
# A share is taken of at least this many responses, so that one unlucky group does not end a run at its start.
_FEWEST = 200
_CAUSES_SHOWN = 3


class Grader:
    """Up to `reward.workers` processes. One that times out or dies is replaced, and only its response is lost."""

    def __init__(self, reward: Reward, start_seconds: float) -> None:
        self._reward = reward
        self._workers = [_Worker(reward, start_seconds) for _ in range(reward.workers)]
        # Last in, first out, so that a worker starts only if the others are ever all busy.
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        for worker in self._workers:
            self._idle.put_nowait(worker)

    async def __aenter__(self) -> "Grader":
        await self._workers[-1].start()  # a reward that cannot be loaded fails before anything is generated
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in self._workers:
            await worker.stop()

    @property
    def ranks_groups(self) -> bool:
        """Whether training must give a group's responses to `grade_group`, since a judge compares them."""
        return False

    async def grade_group(self, submissions: Sequence[Submission], seed: str) -> list[Grade]:
        return await together(map(self.grade, submissions))

    async def grade(self, submission: Submission) -> Grade:
        worker, seconds = await self._idle.get(), self._reward.timeout_seconds
        try:
            await worker.start()
            return Grade(*await worker.ask(submission, seconds))
        except asyncio.TimeoutError:
            return Grade(None, f"The reward took more than {seconds:g} s (`reward.timeout_seconds`)")
        except (EOFError, ConnectionError):
            return Grade(None, "The reward's process died")
        finally:
            self._idle.put_nowait(worker)


class Failures:
    """Counts the responses that got no reward, warns of them, and stops the stage if they are too many."""

    def __init__(
        self, max_share: float, events: EventLog, key: str = "reward.max_failure_share", noun: str = "responses"
    ) -> None:
        """For messages, `key` is the recipe key that holds `max_share`, and `noun` is what is counted, as a plural."""
        self._max_share = max_share
        self._events = events
        self._key = key
        self._noun = noun
        self._latest: deque[bool] = deque(maxlen=_WINDOW)
        self._errors: deque[tuple[str, int]] = deque(maxlen=_WINDOW)
        self._total = 0

    def note(self, grade: Grade, row: int) -> None:
        self._latest.append(grade.error is not None)
        if grade.error is None:
            return
        self._total += 1
        self._errors.append((error := grade.error.rstrip("."), row))
        if self._total.bit_count() == 1:  # at 1, 2, 4, 8 and so on
            self._events.warning(
                f"{self._noun.capitalize()} without a reward so far: {self._total}. "
                f"The last was for row {row + 1}: {error}."
            )
        if sum(self._latest) > self._max_share * max(_FEWEST, len(self._latest)):
            self.require_few(sum(self._latest), len(self._latest))

    def require_few(self, failed: int, responses: int) -> None:
        if failed > self._max_share * responses:
            raise EngineError(
                f"{failed} of {responses} {self._noun} got no reward, which is more than `{self._key}` allows. "
                f"{_most_frequent(list(self._errors)[-failed:])}Fix that, and retry the run."
            )


def _most_frequent(errors: Sequence[tuple[str, int]]) -> str:
    """Errors that differ only in their numbers have one cause, and the last of them stands for it."""
    causes = [re.sub(r"\d+", "", error) for error, _ in errors]
    last = dict(zip(causes, errors, strict=True))
    return "".join(
        f"{count} failed like row {last[cause][1] + 1}: {last[cause][0]}. "
        for cause, count in Counter(causes).most_common(_CAUSES_SHOWN)
    )


class _Worker:
    def __init__(self, reward: Reward, start_seconds: float) -> None:
        self._settings = reward.model_dump(mode="json")
        self._start_seconds = start_seconds
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        if self._process:
            return
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(*_COMMAND, stdin=pipe, stdout=pipe, start_new_session=True)
        try:
            problem = await self.ask(self._settings, self._start_seconds)
        except asyncio.TimeoutError:
            problem = f"Importing the reward took more than {self._start_seconds:g} s (`pool.timeout_seconds`)."
        except (EOFError, ConnectionError):
            problem = "Importing the reward ended its process."
        if problem:
            await self.stop()
            raise EngineError(problem)

    async def ask(self, request: object, seconds: float) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            return json.loads(await asyncio.wait_for(self._process.stdout.readuntil(), seconds))
        except BaseException:
            await self.stop()  # a late reply would be taken for the next one's
            raise

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # A child of the reward's, in a session of its own, could hold a pipe open for ever.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(process.wait(), 5)
