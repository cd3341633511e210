"""Makes the paths in a recipe's settings absolute."""

import os
import re
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files import require_utf8_name
from reprise.artifacts.recipe.data import BUILT_IN_PREFIX, HUB_PREFIX, format_of
from reprise.artifacts.recipe.image import anchor_patches
from reprise.artifacts.user_code import anchor_functions

SOURCE_KEYS = (("data", "train"), ("validation", "sets"), ("eval", "sets"))
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def mapping_at(settings: Any, *parts: str) -> dict[str, Any]:
    for part in parts:
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings if isinstance(settings, dict) else {}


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


def anchor_paths(settings: dict[str, Any], directory: Path) -> None:
    def absolute(path: str) -> str:
        return _absolute(path, directory)

    phases = settings.get("phases")
    for phase in phases if isinstance(phases, list) else []:
        anchor_paths(mapping_at(phase), directory)

    for section, key in SOURCE_KEYS:
        sources = mapping_at(settings, section).get(key)
        for source in sources if isinstance(sources, list) else [sources]:
            path = mapping_at(source).get("path")
            if path and isinstance(path, str):
                mapping_at(source)["path"] = anchor_data(path, directory)
            if isinstance(folder := mapping_at(source).get("image_folder"), str):
                mapping_at(source)["image_folder"] = absolute(folder)

    tasks = mapping_at(settings, "eval").get("lm_eval")
    for entry in map(mapping_at, tasks if isinstance(tasks, list) else []):
        if isinstance(entry.get("task"), str) and entry["task"].endswith((".yaml", ".yml")):
            entry["task"] = absolute(entry["task"])

    for model in (mapping_at(settings, "model"), mapping_at(settings, "algorithm", "teacher")):
        path = model.get("path")
        if path and isinstance(path, str) and (path.startswith((".", "~")) or Path(absolute(path)).exists()):
            model["path"] = absolute(path)

    anchor_patches(mapping_at(settings, "image"), absolute)

    anchor_functions(settings, directory)
