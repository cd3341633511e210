"""From a recipe's `reward` section to reward objects: which of them grade a source, and which golds they accept."""

from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Literal

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import BUILT_IN, Reward
from reprise.engines.rewards.base import BaseReward
from reprise.engines.rewards.user_function import UserReward

Rewards = Mapping[str, BaseReward]
"""By the keys of `Reward.all_parts`."""


def built_in(name: str) -> type[BaseReward]:
    """The class in `builtin/NAME.py`. It is imported on demand, so that a grader starts with only what it needs."""
    module = import_module(f"{__package__}.builtin.{name}")
    own = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    rewards = [each for each in own if issubclass(each, BaseReward)]
    if len(rewards) != 1:
        raise TypeError(f"{module.__name__} must define one subclass of BaseReward, and defines {len(rewards)}.")
    return rewards[0]


def descriptions() -> dict[str, str]:
    """What each built-in reward scores, in one line."""
    return {name: (built_in(name).__doc__ or "").partition("\n")[0] for name in BUILT_IN}


def make_rewards(reward: Reward) -> Rewards:
    """One reward for each part of the section. They are not loaded yet, so none of the user's code runs."""
    return {
        key: UserReward(part, key) if part.is_users else built_in(part.name)(part)
        for key, part in reward.all_parts.items()
    }


def for_source(rewards: Rewards, source: str) -> Rewards:
    chosen = {key: each for key, each in rewards.items() if each.options.grades(source)}
    if not chosen:
        named = ", ".join(dict.fromkeys(f"`{name}`" for each in rewards.values() for name in each.options.sources))
        raise InputError(
            f"No reward grades the data source `{source}`: `reward.parts` is for {named or 'none'}. "
            "Add it to a part's `sources`, or add a part for it."
        )
    return chosen


def deciding(rewards: Rewards) -> Rewards:
    """The rewards that a right response must satisfy. If none of them decides, all do."""

    def decides(reward: BaseReward) -> bool:
        by_default = not reward.grades_only_form and reward.options.weight >= 0
        return by_default if reward.options.decides is None else reward.options.decides

    return {key: each for key, each in rewards.items() if decides(each)} or rewards


def needs_gold(reward: Reward, source: str) -> bool | Literal["tests"] | None:
    """Whether the rows of a data source must have a right answer. It runs none of the user's code."""
    needs = [each.needs_gold for each in make_rewards(reward).values() if each.options.grades(source)]
    if None in needs and not any(needs):
        return None
    return "tests" if "tests" in needs else not needs or any(needs)


def refused_answers(reward: Reward, source: str, answers: Collection[str]) -> set[str]:
    """Those of a data source's distinct answers for which no response could be right.

    Nothing here can hang: it works out no mathematics, and asks neither a user's function nor a service.
    """
    rewards = deciding(for_source(make_rewards(reward), source)).values()
    return {answer for each in rewards for answer in answers if not each.accepts(answer)}
