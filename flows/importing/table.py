"""A project's flags as data: their spellings, their defaults, and why some have no recipe key."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from reprise.artifacts.files import read_text
from reprise.artifacts.recipe.parsing import parse_yaml
from reprise.artifacts.recipe.section import Section

State = Literal["mapped", "dropped", "unmapped"]


class Fate(NamedTuple):
    state: State
    detail: str
    """The recipe's keys, or the reason."""


class Table(Section):
    read: dict[str, str]
    programs: dict[str, dict[str, str]] = {}
    """By a part of the program's name, the defaults that it has in place of those."""
    engines: dict[str, str]
    """The flags that go to each generating engine. Its name for one is what `*` fits, or the key's last part."""
    unmapped: dict[str, str]
    dropped: dict[str, str]
    usual: dict[str, str]

    @classmethod
    @cache
    def of(cls, project: str) -> "Table":
        file = Path(__file__).parent / "tables" / f"{project}.yaml"
        return cls.model_validate(parse_yaml(read_text(file), str(file)))

    def flags_of(self, name: str, given: Iterable[str]) -> list[str]:
        """The one that counts comes first."""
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

    def fate_of(self, flag: str, values: list[str]) -> Fate | None:
        if any(fnmatchcase(flag, pattern) and _same(values, usual) for pattern, usual in self.usual.items()):
            return Fate("dropped", "with this value, it asks for what Reprise does")
        reasons: dict[State, dict[str, str]] = {"unmapped": self.unmapped, "dropped": self.dropped}
        for state, own in reasons.items():
            for reason, patterns in own.items():
                if any(fnmatchcase(flag, pattern) for pattern in patterns.split()):
                    return Fate(state, reason)
        return None


def _same(values: list[str], usual: str) -> bool:
    try:
        return float(" ".join(values)) == float(usual)
    except ValueError:
        return " ".join(values).lower() == usual
