"""What an engine's command line takes, in a form that can be stored and needs no engine."""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel

from reprise.artifacts.documents import Document
from reprise.artifacts.errors import InputError

# They take the flag and do nothing with it.
_IDLE_ACTIONS = ("DeprecatedAction", "_HelpAction")


class Flag(BaseModel):
    field: str
    """Its name among the arguments that a server reports. Aliases share it."""
    takes: Literal["nothing", "one", "several"] = "nothing"
    type: Literal["int", "float"] | None = None
    choices: tuple[str, ...] = ()


class FlagTable(Document):
    """Of one release."""

    flags: dict[str, Flag]

    def text(self) -> str:
        """A line for each flag."""
        head = json.dumps(self.model_dump(exclude={"flags"}))[:-1]
        lines = [
            f'"{name}": {flag.model_dump_json(exclude_defaults=True)}' for name, flag in sorted(self.flags.items())
        ]
        return head + ', "flags": {\n' + ",\n".join(lines) + "\n}}\n"


TableT = TypeVar("TableT", bound=FlagTable)


def number_of(release: str) -> tuple[int, ...]:
    """Without a suffix such as `.post1`."""
    if not (found := re.match(r"v?(\d+)\.(\d+)\.(\d+)", release)):
        raise InputError(f"`{release}` is no release of an engine. Pin one, such as 0.5.15.")
    return tuple(map(int, found.groups()))


def find_table(kind: type[TableT], folder: Path, title: str, release: str) -> TableT:
    """One that has no table gets its neighbours' flags and the older one's limits. Its server has the last word."""
    number, tables = number_of(release), sorted(folder.glob("*.json"), key=lambda path: number_of(path.stem))
    older = [path for path in tables if number_of(path.stem) <= number]
    newer = [path for path in tables if number_of(path.stem) >= number]
    if not older:
        raise InputError(f"The image has {title} {release}. Use one with {tables[0].stem} or later.")
    found = kind.read(older[-1])
    if newer and newer[0] != older[-1]:
        found.flags |= kind.read(newer[0]).flags
    return found


def flags_of(parser: argparse.ArgumentParser, fields: Collection[str]) -> dict[str, Flag]:
    """By name, without the leading dashes."""
    flags = {}
    for action in parser._actions:
        if type(action).__name__ in _IDLE_ACTIONS:
            continue
        names = [option[2:] for option in action.option_strings if option.startswith("--")]
        spellings = [action.dest, *(name.replace("-", "_") for name in names)]
        flag = Flag(
            field=next((each for each in spellings if each in fields), action.dest),
            takes="nothing" if action.nargs == 0 else "several" if action.nargs in ("+", "*") else "one",
            type="int" if action.type is int else "float" if action.type is float else None,
            choices=tuple(sorted(str(choice) for choice in action.choices or () if choice is not None)),
        )
        flags.update(dict.fromkeys(names, flag))
    return flags
