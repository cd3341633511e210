"""What the names of data files tell: which is for training, which are held out, and what the task is called."""

import re
from pathlib import Path

from reprise.artifacts.data.folders import once_each
from reprise.artifacts.errors import InputError
from reprise.artifacts.files import require_utf8_name
from reprise.artifacts.recipe.data import BUILT_IN_PREFIX, HUB_PREFIX, WILDCARD, Source, format_of


def _word(choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({choices})(?![a-z])", re.IGNORECASE)


TEST, VALIDATION = _word("test|eval"), _word("validation|valid|val|dev")
_TRAIN = _word("training|train")
_SAYS_NOTHING = {"", "data", "dataset", "datasets", "rows", "examples", "samples", "raw", "processed", "default"}


def training_file(directory: Path) -> str | None:
    files = [
        each.name for each in _data_files(directory) if not (TEST.search(each.name) or VALIDATION.search(each.name))
    ]
    files = [name for name in files if _TRAIN.search(name)] or files
    files = once_each(directory, files)
    for name in files:
        require_utf8_name(name)
    if files[1:]:
        raise InputError(f"{', '.join(files[:5])} could each be the data. Name one: reprise init {files[0]}")
    return next(iter(files), None)


def siblings(file: Path, role: re.Pattern[str]) -> list[Path]:
    """Named as the file is, with the role in place of `train`, or added."""

    def rest(name: str, word: re.Pattern[str]) -> list[str]:
        return re.findall(r"[^\W_]+", word.sub("", name).lower())

    others = [each for each in _data_files(file.parent) if each != file and role.search(each.name)]
    return [each for each in others if rest(each.name, role) == rest(file.name, _TRAIN)]


def task_name(source: Source) -> str:
    """The file's, or the nearest folder's if that is only `train.jsonl` or the like."""
    parts = Path(source.path.removeprefix(HUB_PREFIX).removeprefix(BUILT_IN_PREFIX)).parts
    if source.path.startswith(HUB_PREFIX) and source.config:
        parts = (*parts[:-1], f"{parts[-1]}-{source.config}")
    for part in reversed(parts):
        stem = re.sub(r"\.\w+(\.gz|\.zst)?$", "", part) if format_of(part) else part
        name = re.sub(r"[^\w.]+|_{2,}", "-", _TRAIN.sub("", WILDCARD.sub("", stem))).strip("-_.")
        if name.lower() not in _SAYS_NOTHING:
            return name
    return "model"


def _data_files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*") if format_of(each.name) and each.is_file())
