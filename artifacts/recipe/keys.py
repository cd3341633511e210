"""Dotted recipe keys, such as `eval.sets.0.path`: their types and descriptions, and which one a typo meant."""

import ast
import difflib
import inspect
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.retired import removal_of
from reprise.artifacts.recipe.schema import Recipe

# Prefixes of the keys that do not change what is learnt. A retry may change them and resume from its checkpoint.
OUTSIDE_THE_LINEAGE = (
    "train.steps",
    "train.epochs",
    "train.max_minutes",
    "train.save_every",
    "train.keep_checkpoints",
    "train.micro_batch_tokens",
    "train.parallel.",
    "train.share_prompts",
    "train.recompute",
    "train.offload_",
    "train.prefetch_layers",
    "train.overlap_",
    "train.max_skipped_updates",
    "train.raw",
    "rollout.backend",
    "rollout.raw",
    "rollout.cache_tokens",
    "rollout.replicas",
    "rollout.tensor",
    "rollout.concurrency",
    "rollout.sync",
    "reward.code",  # an upgrade of Reprise goes on from the checkpoints
    "placement.",
    "checkup",
    "validation.",
    "may_keep_the_start",
    "image",
    "accelerator",
)


_IN_A_PHASE = re.compile(r"phases\.(\d+)\.(.+)")


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def one_or_several(kind: Any) -> Any:
    """The section, if the type is that section or a list of them, as `data.train` is. Else None."""
    options = get_args(kind)
    return options[0] if len(options) == 2 and is_section(options[0]) and get_origin(options[1]) is tuple else None


def all_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key with its field, sections too. The items of a list appear as its item 0."""
    for name, field in section.model_fields.items():
        key = prefix + name
        kind: Any = one_or_several(field.annotation) or field.annotation
        yield key, field
        if get_origin(kind) is tuple:
            key, kind = f"{key}.0", get_args(kind)[0]
        if is_section(kind):
            yield from all_keys(kind, f"{key}.")


def description_of(key: str) -> str:
    """What a key of `all_keys` means: the docstring under its field, or else that of its section's class."""
    *parents, name = parts = key.split(".")
    section = one_or_several(type_at(parents)) or type_at(parents)
    docstrings = (_field_docstrings(each).get(name) for each in section.__mro__ if is_section(each))
    text = section.model_fields[name].description or next(filter(None, docstrings), None)
    return " ".join((text or (type_at(parts).__doc__ if is_section(type_at(parts)) else None) or "").split())


@cache
def _field_docstrings(section: type[BaseModel]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        ast.unparse(field.target): str(after.value.value)
        for field, after in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


def split_key(key: str) -> list[str]:
    """Splits at the dots, except within a mapping's name, such as a Kubernetes label."""
    if found := _IN_A_PHASE.fullmatch(key):
        return ["phases", found[1], *split_key(found[2])]
    for mapping in _mapping_keys():
        if key.startswith(f"{mapping}."):
            return [*mapping.split("."), key.removeprefix(f"{mapping}.")]
    return key.split(".")


@cache
def _mapping_keys() -> list[str]:
    return [key for key, field in all_keys() if get_origin(field.annotation) is dict]


def type_at(parts: Sequence[str]) -> Any:
    if found := _IN_A_PHASE.fullmatch(".".join(parts)):
        return str if found[2] == "name" else type_at(parts[2:])
    kind: Any = Recipe
    for depth, part in enumerate(parts):
        if section := one_or_several(kind):
            kind = get_args(kind)[1] if part.isdecimal() else section
        if is_section(kind) and part in kind.model_fields:
            kind = kind.model_fields[part].annotation
        elif get_origin(kind) is tuple and part.isdecimal():
            kind = get_args(kind)[0]
        elif get_origin(kind) is dict:
            kind = get_args(kind)[1]
        else:
            raise InputError(unknown_key(parts, known_depth=depth))
    return kind


def unknown_key(parts: Sequence[str], known_depth: int) -> str:
    """The error message for a key of which only the first `known_depth` parts exist."""
    key, section = ".".join(parts), ".".join(parts[:known_depth])
    if removal := removal_of(key):
        return removal
    keys = [name for name, _ in all_keys()]
    if difflib.get_close_matches(key, ["extends"], cutoff=0.8):
        return f"Unknown key `{key}`. Did you mean `extends`, at the top of a file?"
    if key in keys:
        return f"In a file, `{key}` is written as nested keys, one under the other. Dots are for overrides."
    for depth in range(1, known_depth):
        if parts[depth].isdecimal() and one_or_several(type_at(parts[:depth])):
            listed, item = ".".join(parts[:depth]), ".".join(parts[: depth + 1])
            keys = [name.replace(f"{listed}.", f"{item}.") for name in keys]
    elsewhere = [name for name in keys if name.rpartition(".")[2] == parts[-1]]
    nearest = difflib.get_close_matches(key, keys, n=1, cutoff=0.85) or elsewhere
    nearest = nearest or difflib.get_close_matches(key, keys, n=1, cutoff=0.7)
    if nearest:
        return f"Unknown key `{key}`. Did you mean `{max(nearest, key=lambda near: near.startswith(section))}`?"
    kind = type_at(parts[:known_depth])
    kind = one_or_several(kind) or kind
    if not is_section(kind):
        return f"Unknown key `{key}`: `{section}` holds a value, not keys."
    return f"Unknown key `{key}`. The keys of `{section or 'a recipe'}` are: {', '.join(kind.model_fields)}."


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings as one mapping from dotted keys."""
    if not isinstance(value, dict | list | tuple) or not value:
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    flat: dict[str, Any] = {}
    for name, item in items:
        flat |= flatten(item, f"{prefix}.{name}" if prefix else str(name))
    return flat
