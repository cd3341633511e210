"""Grades a response with all the parts of a recipe's reward, and sums their scores."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Coroutine, Sequence
from functools import cache, cached_property, partial
from typing import Any

from reprise.artifacts.formats.problems import score_of
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import (
    BaseReward,
    Grade,
    ServiceReward,
    Submission,
    failed,
    graded,
    print_traceback,
    readable,
)
from reprise.engines.rewards.errors import GradingError
from reprise.engines.rewards.registry import Rewards, built_in, deciding, for_source, make_rewards

_ALONE = "name"
"""The key of a reward that is no part of a sum."""


def check_services(reward: Reward) -> None:
    """Raises InputError for a part's service that does not work. None of the user's code is loaded."""

    async def check(service: ServiceReward) -> None:
        service.connect(reward)
        try:
            await service.check_service()
        finally:
            await service.client.close()

    for part in (each for each in reward.all_parts.values() if each.url):
        if isinstance(each := built_in(part.name)(part), ServiceReward):
            asyncio.run(check(each))
        else:
            each.load()
            each.check_reachable()


class CompositeReward:
    """Runs the user's code in this process, one response at a time and with no timeout. Jobs use `Grader`."""

    def __init__(self, reward: Reward) -> None:
        self._rewards = make_rewards(reward)
        for each in self._rewards.values():
            if isinstance(each, ServiceReward):
                each.connect(reward)
            else:
                each.load()
        self._for_source = cache(partial(for_source, self._rewards))

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def check_reachable(self) -> None:
        for each in self._rewards.values():
            if isinstance(each, ServiceReward):
                self._loop.run_until_complete(each.check_service())
            else:
                each.check_reachable()

    def grade(self, submission: Submission) -> Grade:
        rewards, grades = self._for_source(submission.source), {}
        for key, reward in rewards.items():
            begun = begin_part(key, reward, submission)
            grades[key] = begun if isinstance(begun, Grade) else self._loop.run_until_complete(begun)
        return combined(rewards, grades, submission.cut_off)


def begin_part(key: str, reward: BaseReward, submission: Submission) -> Grade | Coroutine[Any, Any, Grade]:
    """Calls one part. If that is asynchronous, its grade is still to be awaited."""
    try:
        # A format penalty applies to a response that is cut off as to any other.
        result = reward(submission._replace(cut_off=False) if _weight_of_form(reward) < 0 else submission)
        return awaited_part(key, reward, result) if inspect.isawaitable(result) else part_grade(key, reward, result)
    except Exception as error:
        return _failure(key, reward, error)


async def awaited_part(key: str, reward: BaseReward, result: Awaitable[Any]) -> Grade:
    try:
        return part_grade(key, reward, await result)
    except Exception as error:
        return _failure(key, reward, error)


async def ranked_part(key: str, reward: ServiceReward, submissions: Sequence[Submission], seed: str) -> list[Grade]:
    try:
        return [part_grade(key, reward, each) for each in await reward.rank(submissions, seed)]
    except Exception as error:
        return [_failure(key, reward, error)] * len(submissions)


def part_grade(key: str, reward: BaseReward, result: Any) -> Grade:
    if isinstance(result, GradingError):
        return _failure(key, reward, result)
    grade = graded(_who(key, reward), result, reward.options.right_from)
    if reward.is_external and grade.final_answer:
        return grade._replace(final_answer=readable(grade.final_answer))
    return grade


def _failure(key: str, reward: BaseReward, error: Exception) -> Grade:
    if isinstance(error, GradingError):
        return Grade(None, readable(f"{_who(key, reward)} failed: {error}"))
    print_traceback(error)
    return failed(_who(key, reward), error)


def _who(key: str, reward: BaseReward) -> str:
    return "The reward" if key == _ALONE else f"The reward `{reward.options.title}`"


def combined(rewards: Rewards, grades: dict[str, Grade], cut_off: bool) -> Grade:
    """A response's grade, from that of each part that applies to it."""
    if failure := next((grades[key] for key in rewards if grades[key].error), None):
        return failure
    if cut_off and not any(_has_a_final_answer(grades[key]) for key in deciding(rewards)):
        # A response that is cut off before its final answer earns nothing for its format either.
        grades = grades | {key: Grade(0.0) for key, each in rewards.items() if _weight_of_form(each) > 0}
    return grades[_ALONE] if _ALONE in rewards else _weighted_sum(rewards, grades)


def _weighted_sum(rewards: Rewards, grades: dict[str, Grade]) -> Grade:
    judges = [grades[key] for key in deciding(rewards)]
    scores: dict[str, float] = {}
    for key, reward in rewards.items():
        title = reward.options.title
        scores[f"{title}_{key.split('.')[1]}" if title in scores else title] = grades[key].reward or 0.0
    total = math.fsum(reward.options.weight * (grades[key].reward or 0.0) for key, reward in rewards.items())
    final_answer = next((each.final_answer for each in judges if each.final_answer is not None), None)
    result = {"score": total, "right": all(each.right for each in judges), "final_answer": final_answer}
    return graded("The sum", result)._replace(parts=scores, credit=_credit(judges))


def _credit(judges: list[Grade]) -> float | None:
    """Every part that decides must be satisfied, so their scores are multiplied."""
    if len(judges) == 1 or all(each.credit is None for each in judges):
        return judges[0].credit
    return math.prod(score_of(each.right, each.credit) for each in judges)


def _weight_of_form(reward: BaseReward) -> float:
    return reward.options.weight if reward.grades_only_form else 0


def _has_a_final_answer(grade: Grade) -> bool:
    return grade.right or grade.final_answer is not None or (grade.reward or 0.0) > 0
