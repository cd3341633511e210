"""The demo's data: short word problems from a seeded generator."""

import random
from typing import NamedTuple

from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX

TRAIN = f"{BUILT_IN_PREFIX}word-problems/train"
HELD_OUT = f"{BUILT_IN_PREFIX}word-problems/held-out"

_SEED = 20260101
_ROWS = {TRAIN: 1000, HELD_OUT: 200}
_HELD_OUT_SHARE = 0.3
_LARGEST = 20

_NAMES = ("Ana", "Ben", "Cleo", "Dev", "Emma", "Finn", "Gita", "Hugo", "Iris", "Jon", "Kim", "Leo")
_THINGS = ("apples", "books", "coins", "cards", "pens", "shells", "stamps", "eggs", "cups", "marbles")
_STORIES = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "A box holds {a} {things}. {name} adds {b} more. How many {things} are in the box?",
        "{name} finds {a} {things} on Monday and {b} on Tuesday. How many {things} is that in all?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "A box holds {a} {things}. {name} takes out {b}. How many {things} are still in the box?",
        "{name} had {a} {things} and lost {b}. How many {things} does {name} have now?",
    ),
    "*": (
        "{name} has {a} bags with {b} {things} in each. How many {things} is that in all?",
        "There are {a} boxes, and each holds {b} {things}. How many {things} are there?",
    ),
}


class Sum(NamedTuple):
    """The arithmetic behind a problem. The larger number comes first, so 3 + 4 and 4 + 3 are one sum."""

    operator: str
    larger: int
    smaller: int

    @property
    def result(self) -> int:
        a, b = self.larger, self.smaller
        return {"+": a + b, "-": a - b, "*": a * b}[self.operator]

    @property
    def solution(self) -> str:
        """SFT learns all of it. The gold is the result alone."""
        return f"{self.larger} {self.operator} {self.smaller} = {self.result}\nAnswer: {self.result}"


def word_problems(name: str) -> list[dict[str, str]]:
    """One of the two sets. They share no sum, so a held-out row is never a training row reworded."""
    sums = _sums_of(name)
    generator = random.Random(f"{_SEED} {name}")
    answers: dict[str, str] = {}
    while len(answers) < _ROWS[name]:
        chosen = generator.choice(sums)
        answers[_tell(chosen, generator)] = chosen.solution
    return [{"question": question, "answer": answer} for question, answer in answers.items()]


def _sums_of(name: str) -> list[Sum]:
    sums = [
        Sum(operator, larger, smaller)
        for operator in _STORIES
        for larger in range(3, (10 if operator == "*" else _LARGEST) + 1)
        for smaller in range(2, min(larger, 10))
    ]
    random.Random(_SEED).shuffle(sums)
    cut = round(len(sums) * _HELD_OUT_SHARE)
    return sums[:cut] if name == HELD_OUT else sums[cut:]


def _tell(chosen: Sum, generator: random.Random) -> str:
    numbers = [chosen.larger, chosen.smaller]
    if chosen.operator != "-":
        generator.shuffle(numbers)
    story = generator.choice(_STORIES[chosen.operator])
    return story.format(name=generator.choice(_NAMES), things=generator.choice(_THINGS), a=numbers[0], b=numbers[1])
