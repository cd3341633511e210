"""The `directory` recipe's data, from a seeded generator: visitors ask for a room, which only a search can tell.

The demonstrations have only easy requests, with one surname. The other sets have full names, and often two people.
"""

import json
import random
from typing import Any

from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX

DEMONSTRATIONS, TRAIN, VALIDATION, HELD_OUT = SETS = tuple(
    f"{BUILT_IN_PREFIX}directory/{name}" for name in ("demonstrations", "train", "validation", "held-out")
)
_ROWS = {DEMONSTRATIONS: 64, TRAIN: 400, VALIDATION: 60, HELD_OUT: 120}
_SEED = 20260102
_ABSENT_SHARE, _TITLED_SHARE = 0.15, 0.2

_FIRST_NAMES = """
    Alice Amy Ana Ben Carl Clara Dan David Ella Emma Eric Felix Fred Hannah Helen Hugo Iris Ivan Jane Jon
    Julia Karen Kate Laura Leo Lucy Maria Mark Nina Oliver Omar Paul Peter Rosa Ruth Sam Sara Tina Tom Victor
"""
# Each is one token of SmolLM2, which often misspells a name that it has to copy in pieces.
_SURNAMES = """
    Adams Ali Anderson Ball Bell Best Bird Black Brown Case Church Clark Collins Cook Cross Davis Day Field Fish
    French Gold Grant Green Hall Han Hay Hill Ho Hope House Jackson Johnson Jones Key Kim King Lake Law Lee Lewis Li
    Lin Lincoln Little Long Lord Love Marsh Martin Miller Moon Newton North Page Park Power Price Ray Read Rich Rose
    Ross Scott Short Silver Small Smart Smith Snow Stone Strong Taylor Wall West White Williams Wilson Winter Wood
    Young
"""
_TITLES = ("Mr ", "Ms ", "Dr ")
_ONE_PERSON = (
    "Where is {wanted}?",
    "Which room is {wanted} in?",
    "I am looking for {wanted}.",
    "I have a parcel for {wanted}.",
    "{wanted} is expecting me.",
    "Where does {wanted} sit?",
    "Can I see {wanted} today?",
    "I am here to meet {wanted}.",
)
_TWO_PEOPLE = (
    "{other} here. Where is {wanted}?",
    "{other} sent me to see {wanted}.",
    "I am {other}, and I need {wanted}.",
    "{other} is away, so I will ask {wanted}.",
    "Where is {wanted}? Thanks, {other}",
    "Which room is {wanted} in? {other} asks.",
    "I have a parcel for {wanted}, from {other}.",
    "I need {wanted}, not {other}.",
)
_SEARCH = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Finds staff.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    },
}


def staff_directory(name: str) -> list[dict[str, Any]]:
    """One of `SETS`. Rooms are drawn for each row, so none can be learnt by heart."""
    generator = random.Random(f"{_SEED} {name}")
    make = _demonstration if name == DEMONSTRATIONS else _request
    first_names, surnames = _share_of(name, _FIRST_NAMES), _share_of(name, _SURNAMES)
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < _ROWS[name]:
        question, row = make(generator, generator.sample(first_names, 2), generator.sample(surnames, 2))
        rows[question] = row
    return list(rows.values())


def _share_of(name: str, words: str) -> list[str]:
    """Training, validation and the held-out set have no name in common."""
    shuffled = random.Random(_SEED).sample(names := words.split(), len(names))
    places = {VALIDATION: [0], HELD_OUT: [1]}.get(name, [2, 3])
    return [word for index, word in enumerate(shuffled) if index % 4 in places]


def _request(generator: random.Random, first_names: list[str], surnames: list[str]) -> tuple[str, dict[str, Any]]:
    wanted, other = map(" ".join, zip(first_names, surnames, strict=True))
    question = generator.choice(_ONE_PERSON + _TWO_PEOPLE).format(wanted=wanted, other=other)
    rooms = dict(zip(surnames, generator.sample(range(100, 500), 2), strict=True))
    return question, {"question": question, "answer": str(rooms[surnames[0]]), "rooms": rooms}


def _demonstration(generator: random.Random, _: list[str], surnames: list[str]) -> tuple[str, dict[str, Any]]:
    title = generator.choice(_TITLES) if generator.random() < _TITLED_SHARE else ""
    question = generator.choice(_ONE_PERSON).format(wanted=title + surnames[0])
    room = generator.randrange(100, 500) if generator.random() > _ABSENT_SHARE else None
    call = {"type": "function", "function": {"name": "search", "arguments": json.dumps({"query": surnames[0]})}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": f"room {room}" if room else "no match"},
        {"role": "assistant", "content": f"Room {room}." if room else "I found nobody."},
    ]
    return question, {"messages": messages, "tools": [_SEARCH]}
