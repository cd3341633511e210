"""Checks a data set's right answers (golds) against the reward, before any device is taken."""

from collections.abc import Collection

from reprise.artifacts.recipe.reward import Reward
from reprise.engines.rewards.registry import deciding, for_source, make_rewards


def needs_gold(reward: Reward, source: str) -> bool:
    """Whether the rows of a data source must have a right answer. It runs none of the user's code."""
    rewards = [each for each in make_rewards(reward).values() if each.options.grades(source)]
    return not rewards or any(each.needs_gold for each in rewards)


def refused_answers(reward: Reward, source: str, answers: Collection[str]) -> set[str]:
    """Those of a data source's distinct answers for which no response could be right.

    Nothing here can hang: it works out no mathematics, and asks neither a user's function nor a service.
    """
    rewards = deciding(for_source(make_rewards(reward), source)).values()
    return {answer for each in rewards for answer in answers if not each.accepts(answer)}
