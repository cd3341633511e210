"""`rollout.raw`: flags that go straight to the engine. They are checked against the flags of its release.

Each release's flags are stored as a table, so that the check needs no engine and runs before any device is taken.
"""

import argparse
import difflib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import Document
from reprise.artifacts.recipe.sections.base import RawSettings

# These argparse actions take the flag and do nothing with it.
_IDLE_ACTIONS = ("DeprecatedAction", "_HelpAction")


class Flag(BaseModel):
    field: str
    """Its name among the arguments that a server reports. Aliases share it."""
    takes: Literal["nothing", "one", "several"] = "nothing"
    type: Literal["int", "float"] | None = None
    choices: tuple[str, ...] = ()


class FlagTable(Document):
    """The flags of one release."""

    flags: dict[str, Flag]

    def text(self) -> str:
        """As JSON with a line for each flag, so that two releases can be compared."""
        head = json.dumps(self.model_dump(exclude={"flags"}))[:-1]
        lines = [
            f'"{name}": {flag.model_dump_json(exclude_defaults=True)}' for name, flag in sorted(self.flags.items())
        ]
        return head + ', "flags": {\n' + ",\n".join(lines) + "\n}}\n"


TableT = TypeVar("TableT", bound=FlagTable)


def number_of(release: str) -> tuple[int, ...]:
    """The release's three numbers, without a suffix such as `.post1`."""
    if not (found := re.match(r"v?(\d+)\.(\d+)\.(\d+)", release)):
        raise InputError(f"`{release}` is no release of an engine. Pin one, such as 0.5.15.")
    return tuple(map(int, found.groups()))


def find_table(kind: type[TableT], folder: Path, title: str, release: str) -> TableT:
    """A release without a table gets the flags of both its neighbours. Its server checks them again as it starts."""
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
    """A parser's flags by name, without the leading dashes."""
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


@dataclass(frozen=True)
class Dialect:
    """An engine's command line. The flags that `rollout.raw` may not set are patterns over their fields."""

    title: str
    command: str
    set_by_key: Mapping[str, str]
    """By the recipe key that sets them."""
    refused: Mapping[str, str]
    """By the reason."""
    own_variables: Sequence[str] = ()
    """Environment variables that Reprise sets for the engine."""

    def require_unset(self, environment: Collection[str]) -> None:
        for name in self.own_variables:
            if name in environment:
                raise InputError(f"`pool.environment` sets {name}, which Reprise needs to set itself. Remove it.")

    def why_reserved(self, field: str) -> str | None:
        """The end of a sentence, or None for a flag that is free."""
        endings = {
            **{f"it follows from `{key}`. Set that instead": each for key, each in self.set_by_key.items()},
            **{f"{reason}. Remove it": each for reason, each in self.refused.items()},
        }
        found = (why for why, patterns in endings.items() for each in patterns.split() if fnmatchcase(field, each))
        return next(found, None)


@dataclass(frozen=True)
class Setting:
    """One entry of `rollout.raw`."""

    name: str
    flag: Flag
    values: tuple[str, ...]

    @property
    def is_on(self) -> bool:
        return self.values[0].lower() == "true"


def raw_value(raw: RawSettings, name: str) -> str | tuple[str, ...] | None:
    return next((value for key, value in raw.items() if key.replace("_", "-") == name), None)


def is_on(raw: RawSettings, name: str) -> bool:
    return str(raw_value(raw, name)).lower() == "true"


def read_raw(raw: RawSettings, flags: Mapping[str, Flag], dialect: Dialect, release: str) -> dict[str, Setting]:
    """The raw settings by their flags' fields. Raises InputError for one that cannot be used."""
    settings: dict[str, Setting] = {}
    for key, value in raw.items():
        name = key.replace("_", "-")
        if name not in flags:
            nearest = difflib.get_close_matches(name.lstrip("-"), flags, n=1)
            advice = f"Did you mean `{nearest[0]}`?" if nearest else f"Use a name from `{dialect.command} --help`."
            raise InputError(f"`rollout.raw.{key}` is no flag of {dialect.title} {release}. {advice}")
        setting = Setting(name, flags[name], (value,) if isinstance(value, str) else tuple(value))
        if reason := dialect.why_reserved(setting.flag.field):
            raise InputError(f"`rollout.raw.{key}` cannot be set: {reason}.")
        if wanted := _unmet(setting, is_list=not isinstance(value, str)):
            raise InputError(f"`rollout.raw.{key}` is `{', '.join(setting.values)}`, but it takes {wanted}.")
        if other := settings.get(setting.flag.field):
            raise InputError(f"`rollout.raw` has `{other.name}` and `{key}`, which are one setting. Keep one.")
        settings[setting.flag.field] = setting
    return settings


def with_raw(arguments: Sequence[str], settings: Mapping[str, Setting], flags: Mapping[str, Flag]) -> list[str]:
    """Each argument is `--name` or `--name=value`. A raw setting takes the place of one for the same field."""
    result = [each for each in arguments if flags[each[2:].partition("=")[0]].field not in settings]
    for setting in settings.values():
        name = setting.name
        opposite = name[3:] if name.startswith("no-") else f"no-{name}"
        if setting.flag.takes == "one":
            result.append(f"--{name}={setting.values[0]}")
        elif setting.flag.takes == "several":
            result += [f"--{name}", *setting.values]
        elif setting.is_on:
            result.append(f"--{name}")
        elif flags.get(opposite) == setting.flag:
            result.append(f"--{opposite}")
    return result


def _unmet(setting: Setting, is_list: bool) -> str | None:
    """What the flag takes, if it was given something else."""
    flag, values = setting.flag, setting.values
    if flag.takes == "nothing":
        return "true or false" if is_list or values[0].lower() not in ("true", "false") else None
    if flag.takes == "one" and is_list:
        return "one value, not a list"
    if not values or (flag.takes == "several" and any(value.startswith("--") for value in values)):
        return "a list of values"
    if flag.choices and not set(values) <= set(flag.choices):
        return f"one of {', '.join(flag.choices)}"
    try:
        for value in values if flag.type else ():
            (int if flag.type == "int" else float)(value)
    except ValueError:
        return "whole numbers" if flag.type == "int" else "numbers"
    return None
