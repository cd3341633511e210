"""A recipe's reward with all its parts, loaded into this process. It runs users' code with no timeout."""

import asyncio
import inspect
import math
from functools import cache, partial

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.formats.problems import F1_PART
from reprise.artifacts.recipe.reward import Part, Reward
from reprise.engines.rewards.base import (
    Grade,
    RewardFunction,
    Submission,
    best_of,
    failed,
    graded,
    print_traceback,
    readable,
)
from reprise.engines.rewards.json_fields import json_fields
from reprise.engines.rewards.label import LabelReward
from reprise.engines.rewards.math.reward import MathReward
from reprise.engines.rewards.multiple_choice import MultipleChoice
from reprise.engines.rewards.text import exact, f1, has_format
from reprise.engines.rewards.user_function import adapted


# JOINED: Which parts of a reward grade a data source, and which of those decide what is right.
def parts_for(reward: Reward, source: str) -> dict[str, Part]:
    parts = {key: part for key, part in reward.all_parts.items() if part.grades(source)}
    if not parts:
        named = ", ".join(dict.fromkeys(f"`{each}`" for part in reward.parts for each in part.sources))
        raise InputError(
            f"No reward grades the data source `{source}`: `reward.parts` is for {named or 'none'}. "
            "Add it to a part's `sources`, or add a part for it."
        )
    return parts


def deciding(parts: dict[str, Part]) -> list[str]:
    """If none of them decides, all do."""
    keys = [
        key
        for key, part in parts.items()
        if (part.name != "format" and part.weight >= 0 if part.decides is None else part.decides)
    ]
    return keys or list(parts)


# JOINED: A recipe's reward, loaded into this process. It runs users' code with no timeout: the grader's workers use it.
class CompositeReward:
    def __init__(self, reward: Reward) -> None:
        self._is_sum = bool(reward.parts)
        self._parts_for = cache(partial(parts_for, reward))
        self._functions = {key: _load(key, part) for key, part in reward.all_parts.items()}
        self._loop: asyncio.AbstractEventLoop | None = None

    def grade(self, submission: Submission) -> Grade:
        parts = self._parts_for(submission.source)
        grades = {}
        for key, part in parts.items():
            grades[key] = self._grade_part(key, part, submission)
            if grades[key].error:
                return grades[key]
        judges = deciding(parts)
        if submission.cut_off and not any(_has_an_answer(grades[key]) for key in judges):
            # Its form earns nothing either.
            grades |= {key: Grade(0.0) for key, part in parts.items() if part.name == "format" and part.weight > 0}
        grade = self._sum(parts, grades) if self._is_sum else grades["name"]
        if any(parts[key].name == "f1" for key in judges):
            # Any other part that decides must be satisfied, as for accuracy.
            measure = math.prod(
                grades[key].reward or 0.0 if parts[key].name == "f1" else float(grades[key].right) for key in judges
            )
            return grade._replace(parts={**(grade.parts or {}), F1_PART: measure})
        return grade

    @staticmethod
    def _sum(parts: dict[str, Part], grades: dict[str, Grade]) -> Grade:
        judges = [grades[key] for key in deciding(parts)]
        scores: dict[str, float] = {}
        for key, part in parts.items():
            title = f"{part.title}_{key.split('.')[1]}" if part.title in scores else part.title
            scores[title] = grades[key].reward or 0.0
        total = math.fsum(part.weight * score for part, score in zip(parts.values(), scores.values(), strict=True))
        final_answer = next((each.final_answer for each in judges if each.final_answer is not None), None)
        result = {"score": total, "right": all(each.right for each in judges), "final_answer": final_answer}
        return graded("The sum", result)._replace(parts=scores)

    def _grade_part(self, key: str, part: Part, submission: Submission) -> Grade:
        who = f"The reward `{part.title}`" if self._is_sum else "The reward"
        try:
            # Being cut off is no way round a penalty.
            is_penalty = part.name == "format" and part.weight < 0
            result = self._functions[key](submission._replace(cut_off=False) if is_penalty else submission)
            if inspect.isawaitable(result):
                # One loop for all calls, so that a reward can keep a client open.
                self._loop = self._loop or asyncio.new_event_loop()
                result = self._loop.run_until_complete(result)
            grade = graded(who, result, part.right_from)
            may_know_a_secret = grade.final_answer and (part.is_users or part.name == "http")
            return grade._replace(final_answer=readable(grade.final_answer or "")) if may_know_a_secret else grade
        except Exception as error:
            print_traceback(error)
            return failed(who, error)


def _has_an_answer(grade: Grade) -> bool:
    return grade.right or grade.final_answer is not None or (grade.reward or 0.0) > 0


def _load(key: str, part: Part) -> RewardFunction:
    match part.name:
        case "math":
            return partial(best_of, MathReward(part))
        case "exact":
            return partial(best_of, exact)
        case "multiple_choice":
            return partial(best_of, MultipleChoice(part.choices))
        case "label":
            return LabelReward(part.labels)
        case "json":
            return json_fields
        case "f1":
            return partial(best_of, f1)
        case "format":
            return partial(has_format, part.pattern)
        case "http":
            from reprise.engines.rewards.http import Service  # httpx is slow to import

            return Service(part)
    return adapted(UserFunction.parse(part.name).load(), f"reward.{key}")
