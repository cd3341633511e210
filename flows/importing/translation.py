"""The state of one import: which flags each rule read, which recipe keys it wrote, and so what became of each flag."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from reprise.artifacts.files.atomic import read_text
from reprise.artifacts.recipe.draft import RecipeDraft
from reprise.artifacts.recipe.parsing import parse_yaml
from reprise.artifacts.recipe.sections.base import Section
from reprise.flows.importing.launch import Launch
from reprise.flows.importing.shell.gaps import origins, redacted

T = TypeVar("T")
State = Literal["mapped", "dropped", "unmapped"]


class FlagStatus(NamedTuple):
    """What became of a flag."""

    state: State
    detail: str
    """The recipe's keys, or the reason."""


class FlagRules(Section):
    """A project's file in tables/: its flags, their defaults, and why some have no recipe key."""

    read: dict[str, str]
    programs: dict[str, dict[str, str]] = {}
    """Other defaults, for the programs whose name contains the key."""
    engines: dict[str, str]
    """The flags that are passed to each generator. Its own name for a flag is what `*` matches, or the last part."""
    unmapped: dict[str, str]
    dropped: dict[str, str]
    usual: dict[str, str]

    @classmethod
    @cache
    def of(cls, project: str) -> "FlagRules":
        file = Path(__file__).parent / "tables" / f"{project}.yaml"
        return cls.model_validate(parse_yaml(read_text(file), str(file)))

    def flags_of(self, name: str, given: Iterable[str]) -> list[str]:
        """The given flags that this name stands for. The first takes precedence."""
        patterns = self.read.get(name, "").partition(" = ")[0].split()
        return [flag for pattern in patterns for flag in given if fnmatchcase(flag, pattern)]

    def default_of(self, name: str, program: str) -> list[str]:
        own = next((defaults for part, defaults in self.programs.items() if part in program), {})
        return own.get(name, self.read.get(name, "").partition(" = ")[2]).split()

    def engine_name_of(self, flag: str, engine: str) -> str | None:
        for pattern in (each for each in self.engines[engine].split() if fnmatchcase(flag, each)):
            start = pattern[:-1] if pattern.endswith("*") else pattern[: pattern.rfind(".") + 1]
            return flag.removeprefix(start).replace("_", "-")
        return None

    def status_of(self, flag: str, values: list[str]) -> FlagStatus | None:
        if any(fnmatchcase(flag, pattern) and _same(values, usual) for pattern, usual in self.usual.items()):
            return FlagStatus("dropped", "its value is what Reprise does anyway")
        reasons: dict[State, dict[str, str]] = {"unmapped": self.unmapped, "dropped": self.dropped}
        for state, own in reasons.items():
            for reason, patterns in own.items():
                if any(fnmatchcase(flag, pattern) for pattern in patterns.split()):
                    return FlagStatus(state, reason)
        return None


def _same(values: list[str], usual: str) -> bool:
    try:
        return float(" ".join(values)) == float(usual)
    except ValueError:
        return " ".join(values).lower() == usual


class Untranslatable(Exception):
    """A rule cannot finish. `name` is the table's name of the flag at fault, or empty."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason


class Translation:
    """The script's training job, while it is being translated.

    Inside `with job.rule(...)`, a rule reads values by the table's names (`job.count("steps")`), and writes recipe keys
    (`job.put("train.steps", ...)`). Where the script has no such flag, it gets the project's default.
    """

    def __init__(self, launch: Launch, directory: Path, draft: RecipeDraft) -> None:
        self.launch, self.directory, self.draft, self.table = launch, directory, draft, FlagRules.of(launch.project)
        self.notes = list(launch.notes)
        self.problems: list[str] = []
        self.is_supervised = False
        self.decided: dict[str, FlagStatus] = {}
        self._implied: dict[str, FlagStatus] = {}
        self._read: list[str] = []
        self._written: dict[str, Any] = {}

    @contextmanager
    def rule(self, *needed: str) -> Iterator[None]:
        """If the rule raises Untranslatable, it writes nothing, and the `needed` keys become FILL_IN."""
        self._read, self._written = [], {}
        try:
            yield
        except Untranslatable as problem:
            flag = next(iter(self.given(problem.name)), None)
            self.mark(problem.name, "unmapped", problem.reason)
            if needed and all(map(self.draft.is_fixed, needed)):
                self.mark(problem.name, "dropped", f"your `{needed[0]}` takes its place")
            for key in needed:
                self.draft.leave_open(key, f"{self.spelt(flag)}: {problem.reason}" if flag else problem.reason)
            implied = FlagStatus("unmapped", f"`{needed[0]}` could not be worked out" if needed else problem.reason)
        else:
            for key, value in self._written.items():
                self.draft.put(key, value)
            implied = FlagStatus("dropped", "with the script's other settings, it changes nothing")
            for flag in self._read if self._written else ():
                self.decided.setdefault(flag, FlagStatus("mapped", ", ".join(self._written)))
        for flag in self._read:
            self._implied.setdefault(flag, implied)

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            self._written[key] = value

    def mark(self, name: str, state: State, reason: str) -> None:
        for flag in self.given(name)[:1]:
            self.decided[flag] = FlagStatus(state, reason)

    def statuses(self) -> dict[str, FlagStatus]:
        read = {flag for name in self.table.read for flag in self.given(name)}
        lacking = "SFT does not use" if self.is_supervised else "the recipe lacks"
        unused = f"it goes with a setting that {lacking}, or that could not be worked out"
        return {
            redacted(self.spelt(flag), self.launch.secrets): self.decided.get(flag)
            or self._implied.get(flag)
            or self.table.status_of(flag, values)
            or FlagStatus("unmapped", unused if flag in read else "Reprise has no such setting")
            for flag, values in self.launch.flags.items()
        }

    def spelt(self, flag: str) -> str:
        """The flag as the script writes it."""
        is_whole = flag.startswith("--") or (self.launch.project != "slime" and "-" not in flag)
        return flag if is_whole else f"--{flag}"

    def given(self, name: str) -> list[str]:
        return self.table.flags_of(name, self.launch.flags)

    def setting(self, key: str) -> Any:
        """A recipe key's value, from an earlier rule or an override."""
        if key not in self.draft.values:
            raise Untranslatable("", f"it follows from `{key}`")
        return self.draft.values[key]

    def values(self, name: str) -> list[str]:
        if not (flags := self.given(name)):
            return self.table.default_of(name, self.launch.program)
        values = self.launch.flags[flags[0]]
        for flag in flags:
            if self.launch.flags[flag] == values:
                self._read.append(flag)
            else:
                self._implied.setdefault(flag, FlagStatus("unmapped", f"{self.spelt(flags[0])} takes its place"))
        if problem := self.withheld(values):
            raise Untranslatable(name, problem)
        return values

    def consider(self, *names: str) -> None:
        """Counts flags as the rule's, whether or not it comes to need their values."""
        self._read += [flag for name in names for flag in self.given(name)]

    def withheld(self, values: list[str]) -> str | None:
        """Why these values cannot go into the recipe, if they cannot."""
        if causes := origins(*values):
            return f"its value needs {causes[0]}"
        return "it holds a secret" if any(redacted(each, self.launch.secrets) != each for each in values) else None

    def text(self, name: str) -> str | None:
        text = next(iter(self.values(name)), None)
        if text is None or self.launch.project == "slime":
            return text
        return None if text.lower() in ("null", "none") else text.strip("'\"")

    def required(self, name: str) -> str:
        if not (text := self.text(name)):
            raise Untranslatable(name, "the script gives no value for it")
        return text

    def items(self, name: str) -> list[str]:
        """Several words, or a list in brackets."""
        values = self.values(name)
        if (joined := " ".join(values).strip("'\"")).startswith("["):
            values = joined.strip("[]").split(",")
        return [text for each in values if (text := each.strip(" \n'\""))]

    def number(self, name: str) -> float:
        try:
            if math.isfinite(number := float(self.required(name))):
                return number
        except ValueError:
            pass
        raise Untranslatable(name, "its value is not a number")

    def count(self, name: str, least: int = 1) -> int:
        if (number := self.number(name)) % 1 or number < least:
            raise Untranslatable(name, f"its value is not a whole number of at least {least}")
        return int(number)

    def positive(self, name: str) -> int | None:
        """None for -1, 0 or no value, which all mean off."""
        return self.count(name) if self.text(name) and self.number(name) > 0 else None

    def is_on(self, name: str) -> bool:
        if self.launch.project != "slime":
            return (self.text(name) or "").lower() in ("true", "1")
        self.values(name)
        return bool(self.given(name))

    def mapping(self, name: str) -> dict[str, Any]:
        try:
            if isinstance(found := json.loads(self.text(name) or "{}"), dict):
                return found
        except ValueError:
            pass
        raise Untranslatable(name, "its value is not a JSON object")

    def choice(self, name: str, meanings: Mapping[str, T]) -> T:
        if (text := self.required(name).lower()) not in meanings:
            raise Untranslatable(name, f"Reprise has no `{text}`. It can import {', '.join(meanings)}")
        return meanings[text]
