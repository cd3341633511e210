"""Merging a recipe's layers: the files that it `extends`, and the per-accelerator settings in each.

Each file's relative paths are made absolute ("anchored") before it is merged, since they start from its own folder.
"""

import os
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text, require_utf8_name
from reprise.artifacts.files.user_code import anchor_function, anchor_functions
from reprise.artifacts.recipe.parsing import MOST_BYTES, parse_yaml
from reprise.artifacts.recipe.sections.base import Settings, mapping_at, mappings_in
from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX, HUB_PREFIX, format_of

BY_ACCELERATOR = "accelerators"
OTHERS = "*"
"""Stands for each accelerator that no file names."""
_MOST_FILES = 32
_MOST_ACCELERATORS = 16
_SOURCE_KEYS = (("data", "train"), ("validation", "sets"), ("eval", "sets"))
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def read_layers(file: Path, named: Mapping[str, Path | None]) -> list[Settings]:
    """The settings of each file, lowest first. `named` has what can be extended by name; None is an empty file."""
    layers = _read(file, named, extending=[], sizes={})
    if len({name for layer in layers for name in layer[BY_ACCELERATOR]}) > _MOST_ACCELERATORS:
        raise InputError(f"{file} names more than {_MOST_ACCELERATORS} `{BY_ACCELERATOR}`. Remove those not in use.")
    return layers


def _read(
    file: Path, named: Mapping[str, Path | None], extending: Sequence[Path], sizes: dict[Path, int]
) -> list[Settings]:
    """`extending` is the chain of files that led here, and `sizes` collects the size of each file that was read."""
    if (real := file.resolve()) in extending:
        raise InputError(f"{file} extends itself, by way of {extending[-1]}. Remove one `extends`.")
    if real in sizes:
        return []  # a file that two bases extend counts once, or it would undo what the first made of it
    sizes[real] = file.stat().st_size if file.is_file() else 0
    if len(sizes) > _MOST_FILES:
        raise InputError(f"{extending[0]} comes to more than {_MOST_FILES} files through `extends`. Join some.")
    if sum(sizes.values()) > MOST_BYTES:
        raise InputError(
            f"{file} has {sizes[real]:,} bytes, and a recipe with all that it extends may have {MOST_BYTES:,}. "
            "If it is data, name it in a recipe, as `data.train.path`."
        )
    settings = parse_yaml(read_text(file), str(file))
    if settings is None and extending:
        return []
    if not isinstance(settings, dict):
        raise InputError(f"{file} is not a recipe. A recipe is YAML with at least `model`, `data` and `eval`.")
    for each in (settings, *_by_accelerator(settings, file).values()):
        anchor_paths(each, file.parent)
    bases, layers = settings.pop("extends", None) or [], []
    for name in bases if isinstance(bases, list) else [bases]:
        if base := _find(name, file, named):
            layers += _read(base, named, [*extending, real], sizes)
    return [*layers, settings]


def _find(name: object, file: Path, named: Mapping[str, Path | None]) -> Path | None:
    if not isinstance(name, str):
        raise InputError(f"{file}: `extends` takes a file or a list of files, not {name!r}.")
    base = file.parent / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on ~nobody)
    if base.is_file():
        return base
    if name not in named:
        raise InputError(f"{file} extends {base}, which is no file. Give a file, or one of: {', '.join(named)}.")
    return named[name]


def _by_accelerator(settings: Settings, file: Path) -> dict[str, Settings]:
    sections = settings.get(BY_ACCELERATOR) or {}
    if not isinstance(sections, dict) or not all(isinstance(each, dict | None) for each in sections.values()):
        raise InputError(f"{file}: write `{BY_ACCELERATOR}` as {{NAME: {{pool: ..., rollout: ...}}}}.")
    for name, own in sections.items():
        if "accelerator" in mapping_at(own, "pool") or BY_ACCELERATOR in mapping_at(own):
            raise InputError(f"{file}: `{BY_ACCELERATOR}.{name}` cannot choose an accelerator. Set `pool.accelerator`.")
    settings[BY_ACCELERATOR] = {name: own or {} for name, own in sections.items()}
    return settings[BY_ACCELERATOR]


def flattened(layers: Sequence[Settings]) -> Settings:
    """Merges the layers. Each accelerator's entry undoes those of the others, so a stored run can switch."""
    names = [*dict.fromkeys(name for layer in layers for name in layer[BY_ACCELERATOR]), OTHERS]
    variants: dict[str, Settings] = {name: {} for name in names}
    for layer in layers:
        common = {key: value for key, value in layer.items() if key != BY_ACCELERATOR}
        for name, variant in variants.items():
            _merge(variant, common)
            _merge(variant, layer[BY_ACCELERATOR].get(name, {}))
    differences = {name: _difference(variant, list(variants.values())) for name, variant in variants.items()}
    return {**variants[OTHERS], BY_ACCELERATOR: differences if len(names) > 1 else {}}


def for_accelerator(settings: Settings, accelerator: str) -> Settings:
    """Applies one accelerator's entry to flattened settings."""
    result, sections = deepcopy(settings), settings[BY_ACCELERATOR]
    _apply_difference(result, sections.get(accelerator, sections.get(OTHERS, {})))
    return result


def _apply_difference(settings: Settings, difference: Settings) -> None:
    for key, value in difference.items():
        if isinstance(value, dict):
            _apply_difference(inner := mapping_at(settings, key), value)
            value = inner or None
        settings[key] = deepcopy(value)
        if value is None:
            del settings[key]


def _merge(settings: Settings, over: Settings) -> None:
    """Null removes a value, but leaves a section: one whose keys are all commented out reads as null too."""
    for key, value in over.items():
        if isinstance(value, dict):
            if not isinstance(settings.get(key), dict):
                settings[key] = {}
            _merge(settings[key], value)
        elif value is not None or not isinstance(settings.get(key), dict):
            settings[key] = deepcopy(value)


def _difference(own: Settings, everyones: Sequence[Settings]) -> Settings:
    difference = {}
    for key in dict.fromkeys(key for each in everyones for key in each):
        values = [each.get(key) for each in everyones]
        if any(value != values[0] for value in values):
            are_sections = all(isinstance(value, dict | None) for value in values)
            inner = [mapping_at(value) for value in values]
            difference[key] = _difference(mapping_at(own, key), inner) if are_sections else own.get(key)
    return difference


def anchor_paths(settings: Settings, directory: Path) -> None:
    """Makes all paths absolute, in place. `image.python` is a path on the nodes, and stays as it is."""
    for phase in mappings_in(settings.get("phases")):
        anchor_paths(phase, directory)
    for section, key in _SOURCE_KEYS:
        for source in mappings_in(mapping_at(settings, section).get(key)):
            if (path := source.get("path")) and isinstance(path, str):
                source["path"] = anchor_data(path, directory)
            if isinstance(folder := source.get("image_folder"), str):
                source["image_folder"] = _absolute(folder, directory)
    for entry in mappings_in(mapping_at(settings, "eval").get("lm_eval")):
        if isinstance(task := entry.get("task"), str) and task.endswith((".yaml", ".yml")):
            entry["task"] = _absolute(task, directory)
    for model in (mapping_at(settings, "model"), mapping_at(settings, "algorithm", "teacher")):
        if (path := model.get("path")) and isinstance(path, str):
            absolute = _absolute(path, directory)
            if path.startswith((".", "~")) or Path(absolute).exists():
                model["path"] = absolute
    if (template := mapping_at(settings, "model").get("chat_template")) and isinstance(template, str):
        settings["model"]["chat_template"] = _absolute(template, directory)
    for patch in mappings_in(mapping_at(settings, "image").get("patches")):
        if (file := patch.get("file")) and isinstance(file, str):
            patch["file"] = _absolute(file, directory)
    anchor_functions(settings, directory)
    _anchor_agent(mapping_at(settings, "rollout", "agent"), directory)


def _anchor_agent(agent: Settings, directory: Path) -> None:
    if isinstance(function := agent.get("function"), str):
        agent["function"] = anchor_function(function, directory)
    if isinstance(python := agent.get("python"), str) and "/" in python:  # or else it is looked for on the PATH
        agent["python"] = _absolute(python, directory)
    if isinstance(own := agent.get("directory"), str) or function or agent.get("command"):
        agent["directory"] = os.path.normpath(_absolute(own or ".", directory))


def anchor_data(path: str, directory: Path) -> str:
    """OWNER/NAME is on the hub, unless it is named like a data file or OWNER is a folder here."""
    if path.startswith((BUILT_IN_PREFIX, HUB_PREFIX)) and "://" not in path:
        return path
    if _HUB_NAME.fullmatch(path) and not format_of(path) and not (directory / path).parent.exists():
        return HUB_PREFIX + path
    return _absolute(path, directory)


def _absolute(path: str, directory: Path) -> str:
    if "://" in path:
        raise InputError(f"{path.partition('?')[0]} is a URL. Download it, and give the path of the copy.")
    absolute = str(directory.absolute() / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~nobody)
    require_utf8_name(absolute)
    return absolute
