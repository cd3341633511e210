"""A process that grades. The argument is the reward's name, and each line of JSON in gets one out."""

import asyncio
import ctypes
import inspect
import json
import os
import signal
import sys
import traceback

from reprise.artifacts.errors import InputError
from reprise.engines.rewards import Grade, RewardFunction, failed, find_reward, grade, graded

_PR_SET_PDEATHSIG = 1


def main(name: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # even from inside a reward that hangs
    # The reward may print and read as it likes, without touching the two pipes.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(value: Grade | str | None) -> None:
        print(json.dumps(value), file=replies, flush=True)

    try:
        reward = find_reward(name)
    except Exception as error:
        traceback.print_exc()
        return reply(str(error) if isinstance(error, InputError) else failed("Importing the reward", error).error)
    reply(None)
    loop = asyncio.new_event_loop()  # one for all calls, so that a reward can keep a client open
    for line in requests:
        reply(_grade(loop, reward, *json.loads(line)))


def _grade(loop: asyncio.AbstractEventLoop, reward: RewardFunction, prompt: str, response: str, answer: str) -> Grade:
    try:
        result = grade(reward, prompt, response, answer)
        return graded("The reward", loop.run_until_complete(result) if inspect.isawaitable(result) else result)
    except Exception as error:
        traceback.print_exc()
        return failed("The reward", error)


if __name__ == "__main__":
    main(sys.argv[1])
