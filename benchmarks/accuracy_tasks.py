"""The tasks on which time to accuracy is measured. All their rows are generated, and no held-out row is trained."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

from reprise.artifacts.data.readers.word_problems import HELD_OUT, TRAIN, word_problems

Row = dict[str, Any]
_SCORED_ROWS = 64
_AISLES = {
    "food": "apples bread cheese rice pasta honey butter eggs carrots milk beans onions soup grapes bacon yogurt "
    "lemons cereal potatoes cookies flour tomatoes sausages bananas",
    "clothes": "shirts socks jeans coats hats gloves scarves dresses boots sweaters skirts jackets belts pajamas "
    "shorts ties sandals vests blouses trousers hoodies mittens suits sneakers",
    "tools": "hammers drills saws wrenches screws nails pliers ladders chisels shovels axes bolts clamps rakes "
    "screwdrivers sandpaper crowbars mallets spades hinges rivets hacksaws trowels grinders",
    "toys": "dolls puzzles kites marbles balloons puppets crayons blocks rattles dominoes frisbees robots "
    "stickers yoyos dice teddies legos swings pinwheels slinkies playsets figurines bubbles dollhouses",
}
_REQUESTS = ("Where are the {}?", "I am looking for {}.", "Do you sell {}?", "I need {} today.", "We ran out of {}.")


@dataclass(frozen=True)
class Task:
    """What both sides are given."""

    train: list[Row]
    new_tokens: int
    steps: int
    """The most that are made."""
    held_out: list[Row] = field(default_factory=list)
    """If there are any, RL scores them `every` so many steps until the `target` is reached, and SFT once at its end."""
    every: int = 4
    target: float = 1.0
    seed: int = 0
    learning_rate: float = 1e-6
    prompts: int = 8
    """In a step of RL. SFT has twice as many rows in one, as Reprise has by default."""
    samples: int = 8
    has_labels: bool = False
    """Whether the reward is `is_the_label`, and not `math`."""
    is_supervised: bool = False


def row(question: str, answer: str, system: str | None = None) -> Row:
    before = [{"role": "system", "content": system}] if system else []
    return {"prompt": [*before, {"role": "user", "content": question}], "answer": answer}


def bare_problems(name: str) -> list[Row]:
    """With the result alone as the answer."""
    return [each | {"answer": each["answer"].rpartition(" ")[2]} for each in word_problems(name)]


def is_the_label(response: str, answer: str) -> float:
    return float(response.endswith(answer))


def _half(rows: list[Row], for_search: bool) -> list[Row]:
    """The search for a learning rate never sees the rows on which the result is measured."""
    return rows[for_search::2][:_SCORED_ROWS]


def arithmetic(for_search: bool) -> Task:
    """The demo's word problems. Part of the gain is that the model learns to finish within its 24 tokens."""
    train, held_out = ([row(**each, system="Answer briefly.") for each in bare_problems(n)] for n in (TRAIN, HELD_OUT))
    return Task(train, 24, 100, _half(held_out, for_search), target=0.5)


def aisles(for_search: bool) -> Task:
    """Classification in one token, so that no response can be briefer than another. Held-out rows have 16 new words."""
    system = f"You work in a shop. Name the aisle for the customer. The aisles are: {', '.join(_AISLES)}."
    start = {"role": "assistant", "content": "Aisle:", "prefix": True}

    def requests(goods: slice) -> list[Row]:
        rows = [
            row(request.format(word), aisle, system)
            for aisle, words in _AISLES.items()
            for word in words.split()[goods]
            for request in _REQUESTS
        ]
        random.Random(0).shuffle(rows)
        return [each | {"prompt": [*each["prompt"], start]} for each in rows]

    held_out = requests(slice(16 + for_search, None, 2))[:_SCORED_ROWS]
    return Task(requests(slice(16)), 1, 100, held_out, target=0.8, has_labels=True)


def worked_solutions(for_search: bool) -> Task:
    """SFT on the demo's word problems."""
    train = [row(**each, system="Answer briefly.") for each in word_problems(TRAIN)]
    return replace(arithmetic(for_search), train=train, steps=20, target=0.6, is_supervised=True)
