"""Writing a recipe file, for `reprise init` and `reprise import`."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import all_keys, flatten, split_key, type_at
from reprise.artifacts.recipe.load import OPEN, build_recipe
from reprise.artifacts.recipe.parsing import parse_yaml
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.base import Count

_PLAIN = re.compile(r"(?!null$|Null$|NULL$)(~?/|-?\w)[\w./+-]*(:[\w./-]+)?", re.ASCII)
_SMALLEST = {"model": {"path": "none"}, "data": {"train": {"path": "none"}}, "eval": {"sets": [{"path": "none"}]}}
FIELDS = dict(all_keys())
_ORDER = {key: place for place, key in enumerate(FIELDS)}


class RecipeDraft:
    """Dotted keys with values and comments. Open keys are left for the user to fill in, and overrides always win."""

    def __init__(self, overrides: Sequence[str] = ()) -> None:
        self.values: dict[str, Any] = {}
        self.open: dict[str, str] = {}
        self.comments: dict[str, str] = {}
        self._fixed: set[str] = set()
        for override in overrides:
            key, equals, text = override.partition("=")
            if not equals:
                raise InputError(f"`{override}` is not an override. Write KEY=VALUE, as in train.steps=20.")
            is_nested = type_at(split_key(key)) not in (str, str | None) and text.startswith(("[", "{"))
            self._fixed.add(key)
            given = flatten(parse_yaml(text, f"The override of `{key}`") if is_nested else text, key)
            self.values |= {own: _typed(own, value) for own, value in given.items() if value not in (None, "null")}

    def put(self, key: str, value: Any, comment: str = "") -> None:
        if not self.is_fixed(key) and key not in self.open:
            self.values[key] = value
            self.comments |= {key: comment} if comment else {}

    def leave_open(self, key: str, reason: str) -> None:
        if not self.is_fixed(key):
            self.values.pop(key, None)
            self.open.setdefault(key, reason)

    def is_fixed(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{fixed}.") for fixed in self._fixed)

    def has(self, *starts: str) -> bool:
        return any(key.startswith(starts) for key in self.values)

    def recipe(self, directory: Path, *sections: str) -> Recipe:
        """Validates the values so far, or some sections, without the site file. Missing paths get a placeholder."""
        section = sections or ("",)
        known = RecipeDraft()
        known.values = {key: value for key, value in self.values.items() if key.startswith(section)}
        lacking = [key for key in self.open if key.startswith(section) and key.endswith(".path")]
        for key in (*lacking, "model.path", "eval.sets.0.path"):
            known.values.setdefault(key, "none")
        settings = parse_yaml(known.text(), "The recipe")
        del settings["extends"]
        return build_recipe(settings, [], directory)

    def text(self, heading: Sequence[str] = ()) -> str:
        entries = {key: (value, self.comments.get(key, "")) for key, value in self.values.items()}
        entries |= {key: (OPEN, reason) for key, reason in self.open.items()}
        tree: dict[str, Any] = {}
        for key in sorted(entries, key=_place):
            *sections, name = key.split(".") if key.startswith("accelerators.") else split_key(key)
            holder = tree
            for section in sections:
                holder = holder.setdefault(section, {})
                if not isinstance(holder, dict):
                    raise InputError(f"`{key}` is inside a key that has a value. Set that one instead.")
            holder[name] = entries[key]
        return "\n".join([*(f"# {_one_line(line)}" for line in heading), "extends: [site]", *_lines(tree), ""])


def _typed(key: str, value: Any) -> Any:
    """Converts an override of a count or a switch from text, since other keys are computed from it."""
    kind, field = type_at(split_key(key)), FIELDS.get(key)
    if key.startswith("pool.environment."):  # no secret may be written, and other faults only get a comment
        build_recipe(_SMALLEST, [f"{key}={value}"], Path())
    if kind not in (bool, int, Count, Count | None):
        return value
    try:
        return TypeAdapter(field.rebuild_annotation() if field else kind).validate_python(value)
    except ValidationError as error:
        raise InputError(f"`{key}` is {value!r}. {error.errors()[0]['msg']}.") from None


def _place(key: str) -> list[int]:
    """A sort key that puts keys in the schema's order."""
    parts = key.split(".")
    if parts[0] == "phases" and parts[2:] and parts[1].isdecimal():
        return [_ORDER["phases"], int(parts[1]), *([-1] if parts[2] == "name" else _place(".".join(parts[2:])))]
    listed = re.sub(r"^data\.train\.\d+", "data.train", re.sub(r"^(\w+\.sets)\.\d+", r"\1.0", key)).split(".")
    places = [_ORDER.get(".".join(listed[:depth]), len(_ORDER)) for depth in range(1, len(listed) + 1)]
    return [*places[:2], *(int(part) for part in parts[2:] if part.isdecimal()), *places[2:]]


def _lines(tree: dict[str, Any]) -> Iterator[str]:
    is_list = all(name.isdecimal() for name in tree)
    for name, item in tree.items():
        start = "-" if is_list else f"{_scalar(name)}:"
        if isinstance(item, tuple):
            yield f"{start} {_scalar(item[0])}" + (f"  # {_one_line(item[1])}" if item[1] else "")
        else:
            inner = list(_lines(item))
            yield f"- {inner.pop(0)}" if is_list else start
            yield from (f"  {line}" for line in inner)


def _scalar(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_scalar, value))}]"
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    return re.sub(
        r"[^ -~\xa0-\u2027\u202a-\ud7ff\U00010000-\U0010ffff]", _escape, json.dumps(value, ensure_ascii=False)
    )


def _escape(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
