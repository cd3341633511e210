"""A row with several right answers, which has them as a JSON list of strings."""

import json
from contextlib import suppress
from typing import Any

from reprise.engines.rewards import RewardFunction, Submission


def alternatives(answer: str) -> list[str]:
    """Any other list, such as the interval `[1, 2]`, is one answer."""
    if answer.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            if (items := json.loads(answer)) and all(isinstance(each, str) for each in items):
                return items
    return [answer]


def best_of(reward: RewardFunction, submission: Submission) -> dict[str, Any]:
    results = (reward(submission._replace(answer=gold)) for gold in alternatives(submission.answer))
    return max(results, key=lambda result: result["score"])
