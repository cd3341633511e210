"""Grades a response with all the parts of a recipe's reward, and sums their scores."""

import asyncio
import inspect
import math
from functools import cache, partial

from reprise.artifacts.formats.problems import F1_PART
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import BaseReward, Grade, Submission, failed, graded, print_traceback, readable
from reprise.engines.rewards.registry import Rewards, deciding, for_source, make_rewards


class CompositeReward:
    """Runs the user's code in this process, with no timeout. `Grader` puts it in a process that can be killed."""

    def __init__(self, reward: Reward) -> None:
        self._is_sum = bool(reward.parts)
        self._rewards = make_rewards(reward)
        for each in self._rewards.values():
            each.load()
        self._for_source = cache(partial(for_source, self._rewards))
        self._loop: asyncio.AbstractEventLoop | None = None

    def check_reachable(self) -> None:
        for each in self._rewards.values():
            each.check_reachable()

    def grade(self, submission: Submission) -> Grade:
        rewards = self._for_source(submission.source)
        grades = {}
        for key, reward in rewards.items():
            grades[key] = self._grade_part(reward, submission)
            if grades[key].error:
                return grades[key]
        judges = deciding(rewards)
        if submission.cut_off and not any(_has_a_final_answer(grades[key]) for key in judges):
            # A response that is cut off before its final answer earns nothing for its format either.
            grades |= {key: Grade(0.0) for key, each in rewards.items() if _weight_of_form(each) > 0}
        grade = _weighted_sum(rewards, grades) if self._is_sum else grades["name"]
        if any(each.measures_f1 for each in judges.values()):
            # Any other part that decides must be satisfied, as for accuracy.
            measure = math.prod(
                grades[key].reward or 0.0 if each.measures_f1 else float(grades[key].right)
                for key, each in judges.items()
            )
            return grade._replace(parts={**(grade.parts or {}), F1_PART: measure})
        return grade

    def _grade_part(self, reward: BaseReward, submission: Submission) -> Grade:
        who = f"The reward `{reward.options.title}`" if self._is_sum else "The reward"
        try:
            # A format penalty applies to a response that is cut off as to any other.
            result = reward(submission._replace(cut_off=False) if _weight_of_form(reward) < 0 else submission)
            if inspect.isawaitable(result):
                # One loop for all calls, so that a reward can keep a client open.
                self._loop = self._loop or asyncio.new_event_loop()
                result = self._loop.run_until_complete(result)
            grade = graded(who, result, reward.options.right_from)
            if reward.is_external and grade.final_answer:
                return grade._replace(final_answer=readable(grade.final_answer))
            return grade
        except Exception as error:
            print_traceback(error)
            return failed(who, error)


def _weighted_sum(rewards: Rewards, grades: dict[str, Grade]) -> Grade:
    judges = [grades[key] for key in deciding(rewards)]
    scores: dict[str, float] = {}
    for key, reward in rewards.items():
        title = reward.options.title
        scores[f"{title}_{key.split('.')[1]}" if title in scores else title] = grades[key].reward or 0.0
    total = math.fsum(reward.options.weight * (grades[key].reward or 0.0) for key, reward in rewards.items())
    final_answer = next((each.final_answer for each in judges if each.final_answer is not None), None)
    result = {"score": total, "right": all(each.right for each in judges), "final_answer": final_answer}
    return graded("The sum", result)._replace(parts=scores)


def _weight_of_form(reward: BaseReward) -> float:
    return reward.options.weight if reward.grades_only_form else 0


def _has_a_final_answer(grade: Grade) -> bool:
    return grade.right or grade.final_answer is not None or (grade.reward or 0.0) > 0
