"""Prompt selection: spends samples on the prompts whose groups are likely to have differing rewards.

The order proposes a row. One that has been tried is kept with a chance that grows as its success rate nears a half.
Otherwise another row of the same source is drawn, so a mix keeps its weights. In every fourth pass a row is kept
whatever its rate, so none is starved, and those rows are a fair sample for the alarms.
"""

import hashlib
import math
import random
from collections.abc import Iterable, Mapping
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.checkpoints import Choice
from reprise.artifacts.formats.problems import problem_of
from reprise.artifacts.formats.success_rates import SuccessRates
from reprise.engines.rollout.groups import Group, rewarded
from reprise.engines.rollout.prompt_order import PromptOrder

PASSES_BETWEEN_TURNS = 4
# The policy moves between two groups of one prompt, so the newer counts for more.
_WEIGHT_OF_NEWEST = 0.7
_LEAST_CHANCE, _CHANCE_OF_UNTRIED = 0.05, 0.5
_MOST_DRAWS = 32


def problem_keys(prompts: Iterable[Prompt]) -> NDArray[np.uint64]:
    """A hash of each row's problem, which stays the same when rows are added, removed or reordered."""

    def key(prompt: Prompt) -> int:
        problem = problem_of(prompt.text, prompt.images, prompt.answer, prompt.columns)
        return int.from_bytes(hashlib.blake2b(ascii(problem).encode(), digest_size=8).digest(), "big")

    return np.fromiter(map(key, prompts), np.uint64)


class PromptSelector:
    """Its choices depend only on the seed and on the batches taken so far, so a resumed run makes the same."""

    def __init__(
        self, order: PromptOrder, seed: int, keys: NDArray[np.uint64], rates: SuccessRates, begun: Mapping[int, Choice]
    ) -> None:
        """`keys` has each row's problem."""
        self.rates = rates
        self.choices = dict(begun)
        """By prompt index, for the prompts that have been started and are in no batch yet."""
        self._order = order
        self._seed = seed
        self._problems = np.searchsorted(rates.keys, keys)

    def choose(self, prompt_index: int) -> Choice:
        if prompt_index not in self.choices:
            self.choices[prompt_index] = self._new_choice(prompt_index)
        return self.choices[prompt_index]

    def settle(self, groups: Iterable[Group]) -> set[int]:
        """Learns from a batch's groups. Gives the indexes of the prompts that are a fair sample."""
        fair, rates = set(), self.rates
        for group in sorted(groups, key=lambda each: each.responses[0].group):
            choice = self.choices.pop(prompt_index := group.responses[0].group)
            if choice.is_fair:
                fair.add(prompt_index)
            if (rate := success_rate(group)) is not None:
                problem, before = self._problems[choice.row], self._rate(choice.row)
                rates.latest[problem] = rate if math.isnan(before) else before + _WEIGHT_OF_NEWEST * (rate - before)
                if math.isnan(rates.first[problem]):
                    rates.first[problem] = rate
        return fair

    def _new_choice(self, prompt_index: int) -> Choice:
        row, (epoch, source_rows) = self._order.row_of(prompt_index), self._order.place_of(prompt_index)
        turn = int(self.rates.keys[self._problems[row]]) + epoch + self.rates.earlier_runs
        # Untried rows are all taken. If all counted as fair, a source would weigh more in its first pass.
        if (is_fair := turn % PASSES_BETWEEN_TURNS == 0) or math.isnan(self._rate(row)):
            return Choice(row, is_fair)
        draws = random.Random(f"selection {self._seed} {prompt_index}")
        for _ in range(_MOST_DRAWS):
            if draws.random() < self._chance(row):
                break
            row = draws.choice(source_rows)
        return Choice(row, False, self._rate(row) > 0.5 if self._chance(row) <= _LEAST_CHANCE else None)

    def _rate(self, row: int) -> float:
        return float(self.rates.latest[self._problems[row]])

    def _chance(self, row: int) -> float:
        """The variance of a right-or-wrong reward, as a share of the most that it can be."""
        rate = self._rate(row)
        return _CHANCE_OF_UNTRIED if math.isnan(rate) else max(_LEAST_CHANCE, 4 * rate * (1 - rate))


def success_rate(group: Group) -> float | None:
    """Where rewards differ, a success is one above the mean, so partial credit counts too. None with too few."""
    responses = rewarded(group.responses)
    rewards = [each.reward or 0.0 for each in responses]
    if len(rewards) < 2:
        return None
    if len(set(rewards)) == 1:
        return float(all(each.right for each in responses))
    mean = fmean(rewards)
    return fmean(reward > mean for reward in rewards)
