"""Which files a source means: a file, a folder, a glob or a data set on the hub, and of those one split."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import yaml

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text, require_utf8_name, write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.model_files import lasting_cause
from reprise.artifacts.recipe.data import HUB_PREFIX, WILDCARD, Source, format_of

# JOINED: The files of a user's folder. Links are followed, but never in a circle, and no file counts twice.
MOST_FOLDERS = 100_000


def matching(folder: Path, pattern: str) -> list[str]:
    """The names of the files under the folder that a glob matches. With links, a file may have several."""
    return list(_Search(folder).names("", PurePath(pattern).parts, ()))


def once_each(folder: Path, names: Iterable[str]) -> list[str]:
    """Sorted. Of a file's names, its own counts before a link's, so that a new link changes nothing."""
    top, chosen = os.path.realpath(folder), dict[object, str]()
    real = {name: os.path.realpath(folder / name) for name in names}
    for name in sorted(real, key=lambda name: (real[name] != str(Path(top, name)), name)):
        chosen.setdefault(_identity(Path(real[name])), name)
    return sorted(chosen.values())


def _identity(file: Path) -> object:
    """Some mounts of object stores give all files one inode, so that counts only for hard links."""
    stat = file.stat() if os.path.isfile(file) else None  # noqa: PTH113 (Path's may raise)
    return (stat.st_dev, stat.st_ino) if stat and stat.st_nlink > 1 else file


class _Search:
    """`glob` follows a link to a folder above it until the system gives up."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._folders = 0

    def names(self, start: str, parts: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[str]:
        self._folders += 1
        if self._folders > MOST_FOLDERS:
            raise InputError(
                f"{self._top} has more than the limit of {MOST_FOLDERS:,} folders, with those that links lead to. "
                "Give a narrower folder or glob."
            )
        folder, first, rest = self._top / start, parts[0], parts[1:]
        above = (*above, folder.resolve())
        if first == "**":
            yield from self.names(start, rest or ("*",), above)
        for name in glob.glob("*/" if first == "**" else first, root_dir=folder):  # noqa: PTH207 (Path's has hidden ones)
            path, whole = folder / name, str(PurePath(start, name))
            if not path.is_dir():
                if not rest and (path.is_file() or not path.exists()):  # a broken link is reported when it is read
                    yield whole
            elif (following := parts if first == "**" else rest) and not _leads_back(path, above):
                yield from self.names(whole, following, above)


def _leads_back(folder: Path, above: tuple[Path, ...]) -> bool:
    return folder.is_symlink() and any(each.is_relative_to(folder.resolve()) for each in above)


# JOINED: A data set on the Hugging Face hub. Its files go to that library's cache.
_SECONDS_FOR_THE_LIST = 30
_DOWNLOADS_AT_ONCE = 8


class HubDataset:
    """As of one commit, so that all its files belong together."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        with self._asking():
            listing = self._listing(revision)
        self._commit: str = listing["commit"]
        self.files: list[str] = listing["files"]
        self.card: dict[str, Any] = listing["card"]

    def download(self, names: Sequence[str]) -> Path:
        """Gives the folder that has them."""
        from huggingface_hub import hf_hub_download

        def fetch(name: str) -> str:
            return hf_hub_download(self._name, name, repo_type="dataset", revision=self._commit)

        with self._asking(), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            first, *_ = pool.map(fetch, names)
        return Path(first).parents[names[0].count("/")]

    def _listing(self, revision: str | None) -> dict[str, Any]:
        """It is kept for use offline: the cache alone cannot tell whether a shard is missing."""
        from huggingface_hub import HfApi, cached_assets_path, constants

        kept = cached_assets_path("reprise", "datasets") / f"{digest_of([self._name, revision])}.json"
        if constants.HF_HUB_OFFLINE and kept.is_file():
            return json.loads(kept.read_text())
        info = HfApi().dataset_info(self._name, revision=revision, timeout=_SECONDS_FOR_THE_LIST)
        listing = {
            "commit": info.sha,
            "files": [each.rfilename for each in info.siblings or []],
            "card": {"configs": info.card_data.get("configs") if info.card_data else None},
        }
        write_text(kept, json.dumps(listing))
        return listing

    @contextmanager
    def _asking(self) -> Iterator[None]:
        import httpx

        try:
            yield
        except (OSError, ValueError, httpx.HTTPError) as error:
            cause = lasting_cause(error, self._name)
            raise InputError(
                f"Cannot find the data set {self._name}: it is no file or folder, and the Hugging Face hub did not "
                f"give it ({cause}). Check the name, `revision` and the network. A private or gated one needs "
                "HF_TOKEN. With HF_HUB_OFFLINE=1, an earlier download is used."
            ) from None


# JOINED: The files of one configuration and split, by the conventions of the Hugging Face hub.
Splits = dict[str, list[str]]

_NOT_DATA = {"config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json"}
_SHARD = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}[^/]*$")
_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_NAMES_SHOWN = 3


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
    """With a note, if files are left out by their names alone."""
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
    """Shards name their split. Else folders do, else files. If none does, all are for training."""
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


# JOINED: Which files a source means: a file, a folder, a glob, or a data set on the hub.
_FORMATS = ".parquet, .jsonl, .json, .csv or .tsv, with or without .gz"
_MOST_CARD_CHARACTERS = 2 << 20


class _CardLoader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merge keys copy what aliases share, and a few lines of them can fill the memory."""


class Found(NamedTuple):
    folder: Path
    files: list[Path]
    """All under the folder, in the order of their names."""
    notes: list[str]


def locate_files(source: Source) -> Found:
    path = Path(source.path)
    if source.path.startswith(HUB_PREFIX):
        dataset = HubDataset(source.path.removeprefix(HUB_PREFIX), source.revision)
        names, _ = choose_files(_require_some(dataset.files, source), dataset.card, source)
        folder = dataset.download(names)
        return Found(folder, [folder / name for name in names], [])
    if path.is_file():
        if not format_of(path.name):
            raise InputError(f"Cannot read {path}: the name must end in {_FORMATS}. Save it as one of those.")
        return Found(path.parent, [path], [])
    if path.is_dir():
        names, notes = choose_files(_require_some(matching(path, "**/*"), source), _card(path), source)
        return _found(path, names, notes)
    if not WILDCARD.search(source.path):
        raise InputError(f"The data file {path} does not exist. Give the path of a file or a folder, or a glob.")
    if source.config or source.split:
        raise InputError(f"{path} is a glob, which chooses its files itself. Remove `config` and `split`.")
    folder = Path(folder_of(source.path))
    return _found(folder, _require_some(matching(folder, str(path.relative_to(folder))), source), [])


def folder_of(path: str) -> str:
    """Of a glob, the start that exists as it is written, even if it has brackets. Of any other path, itself."""
    if not WILDCARD.search(path):
        return path
    return str(next(each for each in (Path(path), *Path(path).parents) if each.is_dir()))


def _found(folder: Path, names: list[str], notes: list[str]) -> Found:
    return Found(folder, [folder / name for name in once_each(folder, names)], notes)


def _require_some(names: list[str], source: Source) -> list[str]:
    if found := data_files(names):
        for name in found:
            require_utf8_name(Path(folder_of(source.path), name))
        return found
    raise InputError(f"{source.path} has no data file. Check the path: a file's name must end in {_FORMATS}.")


def _card(folder: Path) -> dict[str, Any]:
    """A clone of a hub data set says in its README which files are what."""
    readme = folder / "README.md"
    before, _, rest = (read_text(readme) if readme.is_file() else "").partition("---\n")
    front = "" if before.strip() else rest.partition("\n---")[0]
    if len(front) > _MOST_CARD_CHARACTERS:
        raise InputError(f"The YAML at the top of {readme} is beyond the limit of 2 MiB. Give a glob.")
    try:
        card = yaml.load(front, _CardLoader)
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"The YAML at the top of {readme} is not valid. Mend it, or give a glob.") from None
    return card if isinstance(card, dict) else {}
