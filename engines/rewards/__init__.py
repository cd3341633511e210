"""Rewards: a score from 0 to 1 for a response, given the right answer."""

from collections.abc import Callable

from reprise.artifacts.recipe.schema import Reward
from reprise.engines.rewards.final_answer import same_final_answer

RewardFunction = Callable[[str, str], float]


def _exact(response: str, answer: str) -> float:
    return float(response.strip() == answer.strip())


def find_reward(settings: Reward) -> RewardFunction:
    rewards: dict[str, RewardFunction] = {"math": same_final_answer, "exact": _exact}
    return rewards[settings.name]


def grade(reward: RewardFunction, prompt: str, response: str, answer: str) -> float:
    """Some chat templates open the thinking block themselves, and the reward must see that."""
    return reward("<think>" + response if prompt.rstrip().endswith("<think>") else response, answer)
