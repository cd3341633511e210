"""The training, evaluation and validation sets. A held-out set is a file beside the data, a split, or a share of it."""

import re
from functools import partial
from pathlib import Path

from reprise.artifacts.data.readers.locating import locate_files, once_each
from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import require_utf8_name
from reprise.artifacts.recipe.draft import RecipeDraft
from reprise.artifacts.recipe.layers import anchor_data
from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX, HUB_PREFIX, WILDCARD, Source, format_of
from reprise.engines.rewards.registry import needs_gold
from reprise.flows.init import tuning

_WORD = r"(?i)(?<![a-z])({})(?![a-z])"
_TRAIN_NAME = re.compile(_WORD.format("training|train"))
_TEST_NAME = re.compile(_WORD.format("test|eval"))
_VALIDATION_NAME = re.compile(_WORD.format("validation|valid|val|dev"))
_GENERIC_NAMES = {"", "data", "dataset", "datasets", "rows", "examples", "samples", "raw", "processed", "default"}
_EVAL, _VALIDATION = "eval.sets.0", "validation.sets.0"
_COLUMNS = {"prompt_column", "prompt_template", "answer_column", "first_option", "image_column", "templated"}
_RESPONSE = {"response_column", "response_template"}


def put_held_out(draft: RecipeDraft, source: Source, rows: int, directory: Path, generates: bool) -> int:
    """Returns about how many rows are left for training. `generates`: validation samples responses, as in RL."""
    written = str(draft.values["data.train.path"])
    _put_found(draft, _EVAL, source, _TEST_NAME, "test", directory)
    _put_found(draft, _VALIDATION, source, _VALIDATION_NAME, "validation", directory)
    if f"{_EVAL}.path" not in draft.values:
        if rows < tuning.FEWEST_ROWS:
            raise InputError(f"{written} has too few rows to hold some out. Add rows, or give a set with --eval FILE.")
        _put_share(draft, _EVAL, source, "held-out", tuning.eval_share(rows))
        share = draft.recipe(directory, "data.", "eval.").eval.sets[0].share or 1
        if rows * share >= tuning.MOST_EVAL_ROWS * 0.9:
            draft.put(f"{_EVAL}.limit", tuning.MOST_EVAL_ROWS)
    validates = rows >= tuning.FEWEST_ROWS_TO_VALIDATE or draft.has("validation.")
    if validates and f"{_VALIDATION}.path" not in draft.values:
        _put_share(draft, _VALIDATION, source, "validation", tuning.validation_share(rows))
    for key, same in ((_EVAL, _COLUMNS), (_VALIDATION, _COLUMNS | _RESPONSE)):
        if path := draft.values.get(f"{key}.path"):
            _put_columns(draft, key, source, same | {"config", "revision", "encoding"} if path == written else same)

    recipe = draft.recipe(directory)
    for own in recipe.validation.sets[:1]:
        if not own.share and any(own.selection == other.selection and not other.share for other in recipe.eval.sets):
            raise InputError(
                f"{own.path} cannot both choose the checkpoint and judge it. Give another file to --validation, "
                "or leave that out."
            )
        needs = partial(needs_gold, recipe.reward)
        most = tuning.most_validation_rows(generates)
        size = rows * own.share if own.share else read_dataset(own, 2 * most, needs_gold=needs).rows
        if size > 1.2 * most:
            draft.put(f"{_VALIDATION}.limit", most)
    shares = sum(each.share or 0 for each in (*recipe.eval.sets, *recipe.validation.sets) if each.path == source.path)
    return max(1, round(rows * (1 - shares)))


def training_file(directory: Path) -> str | None:
    """The folder's only file that looks like training data."""
    files = [each.name for each in _data_files(directory)]
    files = [name for name in files if not (_TEST_NAME.search(name) or _VALIDATION_NAME.search(name))]
    files = [name for name in files if _TRAIN_NAME.search(name)] or files
    files = once_each(directory, files)
    for name in files:
        require_utf8_name(name)
    if files[1:]:
        raise InputError(f"{', '.join(files[:5])} could each be the data. Name one: reprise init {files[0]}")
    return next(iter(files), None)


def _siblings(file: Path, role: re.Pattern[str]) -> list[Path]:
    """The files named like this one but for the role, as bank-test.csv is like bank-train.csv or bank.csv."""

    def rest(name: str, word: re.Pattern[str]) -> list[str]:
        return re.findall(r"[^\W_]+", word.sub("", name).lower())

    others = [each for each in _data_files(file.parent) if each != file and role.search(each.name)]
    return [each for each in others if rest(each.name, role) == rest(file.name, _TRAIN_NAME)]


def task_name(source: Source) -> str:
    """The file's name, or the nearest folder's if the file is just called `train.jsonl` or the like."""
    parts = Path(source.path.removeprefix(HUB_PREFIX).removeprefix(BUILT_IN_PREFIX)).parts
    if source.path.startswith(HUB_PREFIX) and source.config:
        parts = (*parts[:-1], f"{parts[-1]}-{source.config}")
    for part in reversed(parts):
        stem = re.sub(r"\.\w+(\.gz|\.zst)?$", "", part) if format_of(part) else part
        name = re.sub(r"[^\w.]+|_{2,}", "-", _TRAIN_NAME.sub("", WILDCARD.sub("", stem))).strip("-_.")
        if name.lower() not in _GENERIC_NAMES:
            return name
    return "model"


def _data_files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*") if format_of(each.name) and each.is_file())


def _put_found(
    draft: RecipeDraft, key: str, source: Source, role: re.Pattern[str], split: str, directory: Path
) -> None:
    if f"{key}.path" in draft.values or draft.is_fixed(f"{key}.path"):
        return
    written = str(draft.values["data.train.path"])
    if source.is_one_file:
        given = [draft.values.get(f"{each}.path") for each in (_EVAL, _VALIDATION)]
        taken = [Path(anchor_data(each, directory)).resolve() for each in given if each]
        for file in [each for each in _siblings(Path(source.path), role) if each.resolve() not in taken][:1]:
            draft.put(f"{key}.path", str(Path(written).with_name(file.name)))
    elif _has_split(source, split):
        draft.put(f"{key}.path", written)
        draft.put(f"{key}.split", split)


def _has_split(source: Source, split: str) -> bool:
    """A glob, or a folder without splits, gives the same files whichever split is asked for."""
    if source.path.startswith(BUILT_IN_PREFIX):
        return False
    try:
        return not set(locate_files(source.model_copy(update={"split": split})).files) & set(locate_files(source).files)
    except InputError:
        return False


def _put_share(draft: RecipeDraft, key: str, source: Source, name: str, share: float) -> None:
    draft.put(f"{key}.path", draft.values["data.train.path"])
    draft.put(f"{key}.name", name)
    draft.put(f"{key}.share", share, "This share of the rows is held out, and never trained on")
    if source.path.startswith(HUB_PREFIX) or Path(source.path).is_dir():
        draft.put(f"{key}.split", source.split or "train")


def _put_columns(draft: RecipeDraft, key: str, source: Source, names: set[str]) -> None:
    """Copies these keys of the training source to a held-out set."""
    for name, value in source.model_dump(include=names, exclude_defaults=True).items():
        role = name.partition("_")[0]  # a column and a template exclude each other
        if not draft.has(f"{key}.{role}_"):
            draft.put(f"{key}.{name}", value)
