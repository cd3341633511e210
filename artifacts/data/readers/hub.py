"""Data sets on the Hugging Face hub, and the hub's conventions for which files make up a configuration and a split.

`huggingface_hub` lists and downloads files, but knows nothing of splits. That logic is in `datasets`, which is too
heavy to install for it. Local folders follow the same conventions.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.model_files import from_hub
from reprise.artifacts.recipe.sections.data import Source, format_of

T = TypeVar("T")
Splits = dict[str, list[str]]

_NOT_DATA = {"config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json"}
_SHARD = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}[^/]*$")
_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_NAMES_SHOWN = 3
_SECONDS_FOR_THE_LIST = 30
_MOST_LISTED = 1000
"""A repository's description may leave out files beyond so many."""
_DOWNLOADS_AT_ONCE = 8


class HubDataset:
    """A data set as of one commit, so that all its files belong together. They go to the Hugging Face cache."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        listing = self._from_hub(lambda: self._listing(revision))
        self._commit: str = listing["commit"]
        self.files: list[str] = listing["files"]
        self.card: dict[str, Any] = listing["card"]

    def download(self, names: Sequence[str]) -> Path:
        """Downloads these files, and gives the folder that has them."""
        from huggingface_hub import hf_hub_download

        def fetch(name: str) -> str:
            return self._from_hub(lambda: hf_hub_download(self._name, name, repo_type="dataset", revision=self._commit))

        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            first, *_ = pool.map(fetch, names)
        return Path(first).parents[names[0].count("/")]

    def _listing(self, revision: str | None) -> dict[str, Any]:
        """The list of files is stored for use offline: the cache alone cannot tell whether a shard is missing."""
        from huggingface_hub import HfApi, cached_assets_path, constants

        kept = cached_assets_path("reprise", "datasets") / f"{digest_of([self._name, revision])}.json"
        if constants.HF_HUB_OFFLINE and kept.is_file():
            return json.loads(kept.read_text())
        info = HfApi().dataset_info(self._name, revision=revision, timeout=_SECONDS_FOR_THE_LIST)
        files = [each.rfilename for each in info.siblings or []]
        if not files or len(files) >= _MOST_LISTED:
            files = HfApi().list_repo_files(self._name, revision=info.sha, repo_type="dataset")
        listing = {
            "commit": info.sha,
            "files": files,
            "card": {"configs": info.card_data.get("configs") if info.card_data else None},
        }
        write_text(kept, json.dumps(listing))
        return listing

    def _from_hub(self, request: Callable[[], T]) -> T:
        advice = (
            "Check the name, `revision` and the network. A private or gated one needs HF_TOKEN. With HF_HUB_OFFLINE=1, "
            "an earlier download is used."
        )
        return from_hub(request, f"Cannot find the data set {self._name}: it is not a local path", advice)


def data_files(names: Iterable[str]) -> list[str]:
    """Sorted, and without hidden files and those that tools leave beside the data."""
    return sorted(
        name
        for name in names
        if format_of(name)
        and posixpath.basename(name) not in _NOT_DATA
        and not any(part.startswith((".", "__", "~$")) and part != ".." for part in name.split("/"))
    )


def choose_files(names: Sequence[str], card: Mapping[str, Any], source: Source) -> tuple[list[str], list[str]]:
    """The files of the source's configuration and split, and a note if others are left out by their names alone."""
    try:
        config = _config(card.get("configs") or [], source)
        splits = _declared_splits(names, config) if config else _named_splits(names)
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"The `configs` in the README of {source.path} are not valid. Give a glob.") from None
    # Beside `test.jsonl`, a file with another name is the training set, and the one split is not all there is.
    has_one = len(splits) == 1 and (config or list(splits.values()) == [list(names)])
    wanted = [source.split] if source.split else [*source.usual_splits, *(splits if has_one else [])]
    split = next((each for each in wanted if each in splits), None)
    if split is None:
        advice = f"Set `split` to one of: {', '.join(splits)}. Or name a file."
        raise InputError(f"{source.path} has no split `{wanted[0]}`. {advice}")
    if not splits[split]:
        raise InputError(f"{source.path} has no data file for the split `{split}`. Check that it is whole.")
    others = sorted(set(names) - set(splits[split]))
    if config or source.split or not others:
        return splits[split], []
    listed = ", ".join(others[:_NAMES_SHOWN]) + ", ..." * (len(others) > _NAMES_SHOWN)
    return splits[split], [f"{source.path}: only its `{split}` files are read, not {listed}. A glob reads any files."]


def _config(configs: list[dict[str, Any]], source: Source) -> dict[str, Any] | None:
    by_name = {_name(each.get("config_name", "default")): each for each in configs}
    if not by_name:
        if source.config not in (None, "default"):
            raise InputError(f"{source.path} declares no configurations. Remove `config`.")
        return None
    defaults = [name for name, each in by_name.items() if each.get("default") or name == "default" or len(configs) == 1]
    name = source.config or next(iter(defaults), None)
    if name not in by_name:
        problem = f"no configuration `{name}`" if name else "several configurations"
        raise InputError(f"{source.path} has {problem}. Set `config` to one of: {', '.join(by_name)}.")
    return by_name[name]


def _name(value: object) -> str:
    if isinstance(value, list | dict):
        raise TypeError
    return str(value)


def _declared_splits(names: Sequence[str], config: dict[str, Any]) -> Splits:
    folder, entries = config.get("data_dir") or "", config.get("data_files")
    if not entries:
        return _named_splits(_matching(names, folder, "**"))
    if isinstance(entries, dict):
        entries = [{"split": split, "path": patterns} for split, patterns in entries.items()]
    elif isinstance(entries, str) or isinstance(entries[0], str):
        entries = [{"split": "train", "path": entries}]
    return {_name(entry["split"]): _matching(names, folder, entry["path"]) for entry in entries}


def _matching(names: Sequence[str], folder: str, patterns: str | list[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    parted = [posixpath.normpath(posixpath.join(folder, each)).split("/") for each in listed]
    return [name for name in names if any(_is_match(name.split("/"), pattern) for pattern in parted)]


def _is_match(parts: list[str], pattern: list[str]) -> bool:
    """Unlike in `fnmatch`, only `**` crosses folders."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_is_match(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _is_match(parts[1:], pattern[1:])


def _named_splits(names: Sequence[str]) -> Splits:
    """Splits by the names of shards, or else of folders, or else of files. Without such names, all are `train`."""
    splits: Splits = {}
    for name in names:
        if shard := _SHARD.search(name):
            splits.setdefault(shard[1], []).append(name)
    for part_of in (posixpath.dirname, posixpath.basename):
        if not splits:
            for name in names:
                words = set(re.split(r"[-._ /\d]", part_of(name).lower()))
                for split in (split for split, own in _WORDS.items() if words & own):
                    splits.setdefault(split, []).append(name)
    return splits or {"train": list(names)}
