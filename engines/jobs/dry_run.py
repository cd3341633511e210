"""Tries a user's functions before any engine starts: loss and advantage (on a made-up batch), reward, episode, agent.

It runs in the engine environment. The arguments are sections of a recipe as JSON, and the names of those to try.
The last line of output is the problem.
"""

import asyncio
import inspect
import json
import socket
import sqlite3
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Agent, Rollout
from reprise.engines.agents.processes import AgentProcesses
from reprise.engines.rewards.base import print_traceback, readable
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rl.methods import Method
from reprise.engines.system.log_redaction import hide_secrets_in_output


def try_objective(method: Method, prompts: int, samples: int) -> None:
    import torch

    from reprise.engines.rl.advantages import OwnResponses
    from reprise.engines.rl.objective import LossInputs, Objective

    objective, responses = Objective(method), torch.arange(prompts * samples)
    lengths, rewards, groups = 2 + responses % 3, (responses % 2).float(), responses // samples
    logprobs = torch.linspace(-2, -1, int(lengths.sum()), requires_grad=True)
    ones = torch.ones_like(logprobs)
    advantages = objective.advantages(rewards, groups, lengths).of(
        OwnResponses(responses, lengths, lambda own: own), 0 * ones
    )
    loss, _ = objective.loss(logprobs, -logprobs, lengths.tolist(), LossInputs(-ones, advantages, ones, None, -ones))
    if not loss.requires_grad:
        raise InputError("`algorithm.loss` has no gradient. Compute it from `tokens.logprobs`, without detaching them.")


def try_episode(reference: str, shares_loop: bool = False) -> None:
    function = UserFunction.parse(reference).load()
    try:
        inspect.signature(function).bind("episode")
    except TypeError as error:
        raise InputError(f"The function of `rollout.episode` must take (episode): {error}.") from None
    if not inspect.iscoroutinefunction(function):
        raise InputError("`rollout.episode` must name a function that is defined with `async def`.")
    for name, value in () if shares_loop else _kept_by_the_module(function):
        if _belongs_to_one_loop(value):
            raise InputError(
                f"Your episodes share `{name}` ({type(value).__name__}), but each has a thread and an event loop of "
                "its own. If your tools never block, set rollout.share_event_loop=true. Or make it within the "
                "episode, or use one that is made for threads, such as threading.Semaphore or httpx.Client."
            )


async def try_agent(agent: Agent, seconds: float) -> None:
    """Only loads it. There is no policy to call yet, so its address is a port that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with AgentProcesses(agent, f"http://127.0.0.1:{unused.getsockname()[1]}", seconds):
            pass


def _kept_by_the_module(function: Callable[..., Any]) -> Iterator[tuple[str, object]]:
    """Its variables, and what its own containers, classes and objects hold."""
    for name, value in getattr(function, "__globals__", {}).items():
        yield name, value
        is_own = getattr(value, "__module__", None) == function.__module__
        inner = getattr(value, "__dict__", {}) if is_own else value
        if isinstance(inner, Mapping | list | tuple) and not name.startswith("__"):
            yield from ((name, each) for each in (inner.values() if isinstance(inner, Mapping) else inner))


def _belongs_to_one_loop(value: object) -> bool:
    is_only_async = hasattr(type(value), "__aenter__") and not hasattr(type(value), "__enter__")
    return is_only_async or isinstance(value, asyncio.Queue | asyncio.Event | sqlite3.Connection)


@contextmanager
def _ending_with_the_problem(what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        sys.stdout.flush()
        sys.exit(str(error))
    except Exception as error:
        print_traceback(error)
        sys.stdout.flush()
        hint = " Check the name, or add its package to `image.packages`." if isinstance(error, ImportError) else ""
        sys.exit(f"Your {what} fails: {type(error).__name__}: {readable(str(error))}.{hint}")


def main(settings: dict[str, Any], sections: list[str]) -> None:
    rollout = Rollout(**settings["rollout"])
    method = Method.of(Algorithm(**settings["algorithm"]), rollout)
    if "algorithm" in sections and method.user_functions:
        with _ending_with_the_problem("loss or advantage"):
            try_objective(method, rollout.prompts, rollout.samples)
    with _ending_with_the_problem("reward"):
        CompositeReward(Reward(**settings["reward"])).check_reachable()
    if rollout.episode:
        with _ending_with_the_problem("episode"):
            try_episode(rollout.episode, rollout.share_event_loop)
    if rollout.agent.is_set and "rollout" in sections:
        with _ending_with_the_problem("agent"):
            asyncio.run(try_agent(rollout.agent, settings["pool"]["timeout_seconds"]))


if __name__ == "__main__":
    hide_secrets_in_output()
    main(json.loads(sys.argv[1]), sys.argv[2:])
