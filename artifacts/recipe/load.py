"""Loading a recipe: from a YAML file and KEY=VALUE overrides to a validated `Recipe` whose paths are absolute."""

import reprlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import all_keys, flatten, is_section, one_or_several, split_key, type_at, unknown_key
from reprise.artifacts.recipe.layers import (
    BY_ACCELERATOR,
    OTHERS,
    anchor_paths,
    flattened,
    for_accelerator,
    read_layers,
)
from reprise.artifacts.recipe.limits import require_limits, require_short_lists
from reprise.artifacts.recipe.parsing import parse_yaml
from reprise.artifacts.recipe.phases import PHASE_SECTIONS, drop_algorithms_defaults, keep_for_sft_phases
from reprise.artifacts.recipe.retired import refuse_retired
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.base import Settings, mapping_at
from reprise.artifacts.recipe.sections.data import TrainSource
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.train import Train

OPEN = "FILL_IN"
"""Stands for a value that `reprise import` could not know."""
_DEFAULTS = {key: field.default for key, field in all_keys()}
_RL_DEFAULTS = Train().model_dump()
_PROBLEMS_SHOWN = 20
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = 200


def load_recipe(
    file: Path, overrides: Sequence[str], directory: Path, named: Mapping[str, Path | None] | None = None
) -> Recipe:
    """Paths in a file start from its folder, and paths in overrides from `directory`.

    `named` has the files that `extends` can give by name.
    """
    settings = flattened(read_layers(file, named or {}))
    chosen = _accelerator_after(settings, overrides)
    recipe = _validated(for_accelerator(settings, chosen), overrides, directory)
    for name in settings[BY_ACCELERATOR].keys() - {chosen, OTHERS}:  # a retry may switch to any of them
        try:
            _validated(for_accelerator(settings, name), overrides, directory)
        except InputError as error:
            raise InputError(f"In `{BY_ACCELERATOR}.{name}`: {error}") from None
    return recipe


def override_recipe(recipe: Recipe, overrides: Sequence[str], directory: Path) -> Recipe:
    settings = recipe.model_dump(mode="json")
    drop_algorithms_defaults(settings, _RL_DEFAULTS)
    chosen = _accelerator_after(settings, overrides)
    return _validated(
        settings if chosen == recipe.pool.accelerator else for_accelerator(settings, chosen), overrides, directory
    )


def build_recipe(settings: Settings, overrides: Sequence[str], directory: Path) -> Recipe:
    """Builds a recipe from settings, for a command that is given no recipe file."""
    return _validated(deepcopy(settings), overrides, directory)


def with_source_keys(override: str) -> str:
    """Expands `prompt_column=...` to `data.train.prompt_column=...`, for commands that are given a data file."""
    return f"data.train.{override}" if override.partition("=")[0] in TrainSource.model_fields else override


def _accelerator_after(settings: Settings, overrides: Sequence[str]) -> str:
    trial = deepcopy(settings)
    for override in overrides:
        if override.lstrip().startswith(("pool.accelerator", "pool=")):
            _apply(trial, override)
    return str(mapping_at(trial, "pool").get("accelerator") or Pool().accelerator)


def _validated(settings: Settings, overrides: Sequence[str], directory: Path) -> Recipe:
    for override in overrides:
        _apply(settings, override)
    _drop_nulls(settings)
    refuse_retired(settings)
    require_short_lists(settings)
    # Paths from a file are absolute by now, so only their last part is compared.
    if keys := [f"`{key}`" for key, value in flatten(settings).items() if str(value).rpartition("/")[2] == OPEN]:
        raise InputError(f"{OPEN} still stands for {', '.join(keys)}. Put a value in its place, or remove the key.")
    anchor_paths(settings, directory)
    keep_for_sft_phases(settings, _RL_DEFAULTS)
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        raise InputError(_explain(error)) from None
    require_limits(recipe)
    recipe.pool.require_no_secrets()
    for index, phase in enumerate(recipe.phases):
        try:
            require_limits(recipe.phase(index))
        except (ValidationError, InputError) as error:
            problem = _explain(error) if isinstance(error, ValidationError) else error
            raise InputError(f"In the phase `{phase['name']}`: {problem}") from None
    kinds = {each.algorithm.is_supervised for each in recipe.each_phase().values()}
    if recipe.eval.every and kinds == {True}:
        raise InputError("`eval.every` needs a generator, and `sft` has none. Use `validation.sets` instead.")
    if recipe.train.batch_size != _DEFAULTS["train.batch_size"] and kinds == {False}:
        raise InputError("`train.batch_size` is for `sft`. In RL, set `rollout.prompts` and `rollout.samples`.")
    for override in overrides if recipe.phases else ():
        _require_effect(recipe, override.partition("=")[0].strip())
    return recipe


def _require_effect(recipe: Recipe, key: str) -> None:
    """Refuses a top-level override that every phase replaces with a value of its own."""
    shared = flatten(recipe.model_dump(mode="json"))
    if key.partition(".")[0] in PHASE_SECTIONS and key in shared and shared[key] != _DEFAULTS.get(key):
        phases = [flatten(each.model_dump(mode="json")) for each in recipe.each_phase().values()]
        if all(each.get(key, object()) != shared[key] for each in phases):
            raise InputError(
                f"`{key}` has no effect, since every phase has its own. "
                f"Name the phase by its number, as in phases.{len(phases) - 1}.{key}=VALUE."
            )


def _apply(settings: Settings, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"`{override}` is not an override. Write KEY=VALUE, as in train.steps=20.")
    parts = split_key(key.strip())
    if parts[0] in (BY_ACCELERATOR, "extends"):
        raise InputError(
            f"`{parts[0]}` is for recipe files. In an override, give the key itself, as in train.steps=20."
        )
    kind = type_at(parts)
    is_list = text.startswith("[") and any(get_origin(each) is tuple for each in get_args(kind))
    if is_section(kind) or one_or_several(kind) or get_origin(kind) in (tuple, dict) or is_list:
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
        elif one_or_several(type_at(parts[: depth + 1])):
            holder[slot] = _shaped_for(holder[slot], parts, depth + 1)
        holder = holder[slot]


def _shaped_for(sections: Any, parts: Sequence[str], depth: int) -> Any:
    """One section is also a list of one, and the other way round."""
    if parts[depth].isdecimal():
        return [sections] if isinstance(sections, dict) else sections
    if isinstance(sections, list) and len(sections) > 1:
        listed, rest = ".".join(parts[:depth]), ".".join(parts[depth:])
        raise InputError(f"`{listed}` has {len(sections)} items. Say which is meant, as in {listed}.0.{rest}.")
    return sections[0] if isinstance(sections, list) and sections else sections


def _drop_nulls(settings: Settings) -> None:
    """Null means the default. A section whose keys are all commented out reads as null too."""
    for key, field in all_keys():
        *parents, name = key.split(".")
        holder = mapping_at(settings, *parents)
        if holder.get(name, "") is None:
            del holder[name]
        elif get_origin(field.annotation) is dict and isinstance(holder.get(name), dict):
            holder[name] = {own: value for own, value in holder[name].items() if value is not None}


def _explain(error: ValidationError) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors()[:_PROBLEMS_SHOWN]:
        parts = [str(part) for part in problem["loc"]]
        if parts[1:2] == ["raw"] and len(parts) > 2:
            key = ".".join(parts[:3])
            problems[key] = f"`{key}` takes a value or a list of values."
            continue
        key, given = ".".join(parts), _SHORT_REPR.repr(problem["input"])
        if problem["type"] == "too_short" and any(other.startswith(f"{key}.") for other in problems):
            continue
        if problem["type"] == "extra_forbidden":
            problems[key] = unknown_key(parts, known_depth=len(parts) - 1)
        elif problem["type"] == "missing":
            problems[key] = f"`{key}` is missing. Add it to the recipe."
        elif problem["type"] == "model_type":
            example = next(iter((one_or_several(type_at(parts)) or type_at(parts)).model_fields))
            problems[key] = f"`{key}` is a section, not {given}. Write it as {{{example}: ...}}."
        elif problem["type"] == "tuple_type":
            problems[key] = f"`{key}` is a list. Write it as [first, second]."
        elif problem["type"] == "value_error":
            problems[key] = f"`{key}`: {problem['ctx']['error']}."
        else:
            problems[key] = f"`{key}` is {given}. {problem['msg']}."
            if problem["type"] == "string_type":
                problems[key] += " Text that starts with { or [ needs quotes."
        if "\xa0" in key or (isinstance(problem["input"], str) and "\xa0" in problem["input"]):
            problems[key] += " It has a no-break space, as text from a web page does. Type a plain one."
    return "\n".join(problems.values())
