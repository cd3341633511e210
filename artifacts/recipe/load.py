"""From a file and overrides to a validated recipe whose paths are absolute."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from reprise.artifacts.data.word_problems import BUILT_IN_PREFIX
from reprise.artifacts.errors import InputError
from reprise.artifacts.files import read_text
from reprise.artifacts.recipe.keys import all_keys, is_section, type_at, unknown_key
from reprise.artifacts.recipe.parsing import parse_yaml
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.user_code import FUNCTION_KEYS, anchor_function


def load_recipe(file: Path, overrides: Sequence[str], directory: Path) -> Recipe:
    """Paths in the file start from its folder, and paths in overrides from `directory`."""
    settings = parse_yaml(read_text(file), str(file))
    if not isinstance(settings, dict):
        raise InputError(f"{file} is not a recipe. A recipe is YAML with at least `model`, `data` and `eval`.")
    _anchor_paths(settings, file.parent)
    return _finish(settings, overrides, directory)


def override_recipe(recipe: Recipe, overrides: Sequence[str], directory: Path) -> Recipe:
    return _finish(recipe.model_dump(mode="json"), overrides, directory)


def _finish(settings: dict[str, Any], overrides: Sequence[str], directory: Path) -> Recipe:
    for override in overrides:
        _apply(settings, override)
    _drop_nulls(settings)
    _anchor_paths(settings, directory)
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"`{override}` is not an override. Write KEY=VALUE, as in train.steps=20.")
    parts = key.strip().split(".")
    kind = type_at(parts)
    if is_section(kind) or get_origin(kind) is tuple:
        value = parse_yaml(text, f"The override of `{key}`")
    else:
        value = None if text == "null" else text

    holder: Any = settings
    for depth, part in enumerate(parts):
        slot: str | int = part
        if isinstance(holder, list) and part.isdecimal():
            slot = int(part)
            if slot > len(holder):
                raise InputError(f"`{key}` skips an item. The next free index is {len(holder)}.")
            if slot == len(holder):
                holder.append(None)
        elif isinstance(holder, dict):
            holder.setdefault(part, None)
        else:
            raise InputError(f"Cannot set `{key}`: the recipe gives `{'.'.join(parts[:depth])}` no keys.")
        if depth == len(parts) - 1:
            holder[slot] = value
        elif holder[slot] is None:
            holder[slot] = [] if parts[depth + 1].isdecimal() else {}
        holder = holder[slot]


def _drop_nulls(settings: dict[str, Any]) -> None:
    """Null means the default. A section whose keys are all commented out reads as null too."""
    for key, _ in all_keys():
        *parents, name = key.split(".")
        holder = _mapping_at(settings, *parents)
        if holder.get(name, "") is None:
            del holder[name]


def _mapping_at(settings: Any, *parts: str) -> dict[str, Any]:
    for part in parts:
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


def _anchor_paths(settings: dict[str, Any], directory: Path) -> None:
    def absolute(path: str) -> str:
        if "://" in path:
            raise InputError(f"{path.partition('?')[0]} is a URL. Download it, and give the path of the copy.")
        return str(directory.absolute() / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~nobody)

    sets = _mapping_at(settings, "eval").get("sets")
    for source in [_mapping_at(settings, "data", "train"), *(sets if isinstance(sets, list) else [])]:
        path = _mapping_at(source).get("path")
        if path and isinstance(path, str) and not path.startswith(BUILT_IN_PREFIX):
            source["path"] = absolute(path)

    model = _mapping_at(settings, "model")
    path = model.get("path")
    if path and isinstance(path, str) and (path.startswith((".", "~")) or Path(absolute(path)).exists()):
        model["path"] = absolute(path)

    for name, key in FUNCTION_KEYS:
        section = _mapping_at(settings, name)
        if isinstance(section.get(key), str):
            section[key] = anchor_function(section[key], directory)


def _explain(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        key = ".".join(parts)
        if problem["type"] == "too_short" and any(other.startswith(f"{key}.") for other in problems):
            continue
        if problem["type"] == "extra_forbidden":
            problems[key] = unknown_key(parts, known_depth=len(parts) - 1)
        elif problem["type"] == "missing":
            problems[key] = f"`{key}` is missing. Add it to the recipe."
        elif problem["type"] == "model_type":
            example = next(iter(type_at(parts).model_fields))
            problems[key] = f"`{key}` is a section, not {problem['input']!r}. Write it as {{{example}: ...}}."
        elif problem["type"] == "tuple_type":
            problems[key] = f"`{key}` is a list. Write it as [first, second]."
        elif problem["type"] == "value_error":
            problems[key] = f"`{key}`: {problem['ctx']['error']}."
        else:
            problems[key] = f"`{key}` is {problem['input']!r}. {problem['msg']}."
    return "\n".join(problems.values())
