"""Whether a reward needs right answers, and those that it would refuse even if the model gave them."""

from collections.abc import Callable, Collection
from functools import partial

from reprise.artifacts.recipe.reward import Part, Reward
from reprise.engines.rewards.base import Submission, alternatives
from reprise.engines.rewards.composite import deciding, parts_for
from reprise.engines.rewards.json_fields import json_golds
from reprise.engines.rewards.label import can_be_named
from reprise.engines.rewards.math.reward import accepts
from reprise.engines.rewards.multiple_choice import MultipleChoice
from reprise.engines.rewards.text import exact
from reprise.engines.rewards.user_function import reads_answer


def needs_gold(reward: Reward, source: str) -> bool:
    """Whether the rows of a data source must have a right answer. It runs none of the user's code."""
    parts = [part for part in reward.all_parts.values() if part.grades(source)]
    return not parts or any(map(reads_answer, parts))


def refused_answers(reward: Reward, source: str, answers: Collection[str]) -> set[str]:
    """`answers` are the distinct ones of a data source. One with alternatives is refused only if all of them are.

    Nothing here can hang: it works out no mathematics, and asks neither a user's function nor a service.
    """
    parts = parts_for(reward, source)
    tests = [test for key in deciding(parts) if (test := _acceptance(parts[key]))]
    return {answer for accepts in tests for answer in answers if not accepts(answer)}


def _acceptance(part: Part) -> Callable[[str], object] | None:
    match part.name:
        case "math":
            return partial(_any_alternative, accepts)
        case "exact" | "f1":
            return partial(_any_alternative, lambda answer: exact(Submission(answer, answer))["right"])
        case "multiple_choice":
            return partial(_any_alternative, MultipleChoice(part.choices).label_of)
        case "label":
            return partial(_any_alternative, can_be_named)
        case "json":
            return json_golds
    return None


def _any_alternative(accepts: Callable[[str], object], answer: str) -> bool:
    return any(map(accepts, alternatives(answer)))
