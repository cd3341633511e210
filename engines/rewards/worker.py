"""A process that grades. It reads lines of JSON: first the `reward` section with the parts to load, then calls.

It replies to the first with null, or with the problem. Each later line is `[kind, the call's number, grades]`:

- `done`: the call's grades.
- `waiting`: the call awaits something, so the process can take another meanwhile.
- `beat`: the event loop is not blocked. `BEATS` of these come within one timeout, as long as a call waits.
"""

import asyncio
import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission, failed, print_traceback, readable
from reprise.engines.rewards.composite import begin_part
from reprise.engines.rewards.registry import Rewards, make_rewards

BEATS = 100
_PR_SET_PDEATHSIG = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # even from inside a reward that hangs
    # The reward may print and read as it likes, without touching the two pipes.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(value: Any) -> None:
        sys.stdout.flush()  # it ends by being killed
        print(json.dumps(value), file=replies, flush=True)

    try:
        settings, keys = json.loads(requests.readline())
        rewards = make_rewards(section := Reward(**settings))
        for key in keys:
            rewards[key].load()
    except InputError as error:
        return reply(readable(str(error)))
    except Exception as error:
        print_traceback(error)
        return reply(failed("Importing the reward", error).error)
    reply(None)
    _serve(rewards, section.timeout_seconds, requests, reply)


def _serve(rewards: Rewards, seconds: float, requests: TextIO, reply: Callable[[Any], None]) -> None:
    # One loop for all calls, so that a reward can keep a client open.
    loop, waiting = asyncio.new_event_loop(), set[asyncio.Task[None]]()

    def beat() -> None:
        if waiting:
            reply(["beat", None, None])
        loop.call_later(seconds / BEATS, beat)

    async def finish(number: int, parts: list[Grade | asyncio.Task[Grade]]) -> None:
        reply(["waiting", number, None])
        reply(["done", number, [each if isinstance(each, Grade) else await each for each in parts]])

    beat()
    # A plain function is called while the loop stands still, since it may run a loop of its own.
    loop.add_reader(requests, loop.stop)
    while True:
        loop.run_forever()
        if not (line := requests.readline()):  # the next is sent only after a reply, so no line waits in the buffer
            return
        number, keys, fields = json.loads(line)
        begun = [begin_part(key, rewards[key], Submission(*fields)) for key in keys]
        if all(isinstance(each, Grade) for each in begun):
            reply(["done", number, begun])
        else:
            parts = [each if isinstance(each, Grade) else loop.create_task(each) for each in begun]
            waiting.add(task := loop.create_task(finish(number, parts)))
            task.add_done_callback(waiting.remove)


if __name__ == "__main__":
    main()
