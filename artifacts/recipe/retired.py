"""Retired recipe keys and values. A new recipe that has one is refused, and a stored run opens without it."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.base import Settings, mappings_in


class Retired(NamedTuple):
    key: str
    """The dotted key, without the indices of lists."""
    advice: str
    values: tuple[str, ...] = ()
    """If given, only these values are retired, and the key stays."""


_UNFINISHED = "Remove the line: a response that is cut off earns nothing unless it has stated its answer."
RETIRED = (
    Retired("alarms.max_reward_drop", "Remove it. `alarms.collapse_share` says how much of its reward a run may lose."),
    Retired("alarms.reward_window", "Remove it. The window follows from the number of prompts in a step."),
    Retired("alarms.stop", "Remove it: a collapse always stops the run, and `pool.timeout_seconds` ends a stall."),
    Retired(
        "data.overlap",
        "Rows that an evaluation set has are always left out of training. Remove the line. To evaluate on a part of "
        "the training file, give that set a `share`.",
        ("keep",),
    ),
    Retired("reward.last_number", _UNFINISHED, ("always",)),
    Retired("reward.parts.last_number", _UNFINISHED, ("always",)),
)


def without_retired(stored: Any) -> Any:
    """Removes the retired keys from a stored recipe or job spec, before it is validated."""
    if any(_uses(stored)):
        stored = deepcopy(stored)
        for retired, section in list(_uses(stored)):
            del section[retired.key.rpartition(".")[2]]
    return stored


def refuse_retired(settings: Any) -> None:
    for retired, section in _uses(settings):
        value = f": {section[retired.key.rpartition('.')[2]]}" if retired.values else ""
        raise InputError(f"`{retired.key}{value}` has been removed. {retired.advice}")


def removal_of(key: str) -> str | None:
    """The error message for an unknown dotted key, if it is a retired one."""
    plain = "." + ".".join(part for part in key.split(".") if not part.isdecimal())
    gone = (each for each in RETIRED if not each.values and plain.endswith(f".{each.key}"))
    return next((f"`{each.key}` has been removed. {each.advice}" for each in gone), None)


def _uses(settings: Any) -> Iterator[tuple[Retired, Settings]]:
    """Each retired key in the settings, with the section that holds it."""
    for layer in _layers(settings):
        for retired in RETIRED:
            *parents, name = retired.key.split(".")
            sections = [layer]
            for parent in parents:
                sections = [inner for each in sections for inner in mappings_in(each.get(parent))]
            for section in sections:
                if name in section and (not retired.values or section[name] in retired.values):
                    yield retired, section


def _layers(settings: Any) -> Iterator[Settings]:
    """The recipe, and all that has a recipe's keys within it."""
    for layer in mappings_in(settings):
        yield layer
        yield from _layers(layer.get("phases"))
        for by_name in (*mappings_in(layer.get("accelerators")), *mappings_in(layer.get("baselines"))):
            yield from _layers(list(by_name.values()))
