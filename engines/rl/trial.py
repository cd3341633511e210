"""Calls a user's loss and advantage on a made-up batch, before any device is taken.

It runs in the engine environment. The arguments are a Method as JSON, and the numbers of prompts and of samples.
The last line of output is the problem.
"""

import json
import sys
import traceback

import torch

from reprise.artifacts.errors import InputError
from reprise.engines.rl.methods import Method
from reprise.engines.rl.objective import Fixed, Objective


def try_out(method: Method, prompts: int, samples: int) -> None:
    objective, answers = Objective(method), torch.arange(prompts * samples)
    lengths, rewards, groups = 2 + answers % 3, (answers % 2).float(), answers // samples
    logprobs = torch.linspace(-2, -1, int(lengths.sum()), requires_grad=True)
    ones = torch.ones_like(logprobs)
    advantages = objective.advantages(rewards, groups, lengths, 0 * ones)
    loss, _ = objective.loss(logprobs, -logprobs, lengths.tolist(), Fixed(-ones, advantages, ones, None, -ones))
    if not loss.requires_grad:
        raise InputError("`algorithm.loss` has no gradient. Compute it from `tokens.logprobs`, without detaching them.")


if __name__ == "__main__":
    try:
        try_out(Method(**json.loads(sys.argv[1])), *map(int, sys.argv[2:]))
    except InputError as error:
        sys.exit(str(error))
    except Exception as error:
        traceback.print_exc()
        hint = " Check the name, or add its package to `image.packages`." if isinstance(error, ImportError) else ""
        sys.exit(f"Your loss or advantage fails: {type(error).__name__}: {' '.join(str(error).split())}.{hint}")
