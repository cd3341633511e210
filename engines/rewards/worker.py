"""A process that grades. It replies to each line of JSON with one: first the `reward` section, then submissions."""

import ctypes
import json
import os
import signal
import sys

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission, failed, print_traceback, readable
from reprise.engines.rewards.composite import CompositeReward

_PR_SET_PDEATHSIG = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # even from inside a reward that hangs
    # The reward may print and read as it likes, without touching the two pipes.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(value: Grade | str | None) -> None:
        sys.stdout.flush()  # it ends by being killed
        print(json.dumps(value), file=replies, flush=True)

    try:
        reward = CompositeReward(Reward(**json.loads(requests.readline())))
    except InputError as error:
        return reply(readable(str(error)))
    except Exception as error:
        print_traceback(error)
        return reply(failed("Importing the reward", error).error)
    reply(None)
    for line in requests:
        try:
            reply(reward.grade(Submission(*json.loads(line))))
        except InputError as error:
            reply(Grade(None, readable(str(error))))


if __name__ == "__main__":
    main()
