"""Finding the files of a source, which is a file, a folder, a glob or a data set on the hub.

Links are followed, but never in a circle, and no file counts twice.
"""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import yaml

from reprise.artifacts.data.readers.hub import HubDataset, choose_files, data_files
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text, require_utf8_name
from reprise.artifacts.recipe.sections.data import HUB_PREFIX, WILDCARD, Source, format_of

MOST_FOLDERS = 100_000
_FORMATS = ".parquet, .jsonl, .json, .csv or .tsv, with or without .gz"
_MOST_CARD_CHARACTERS = 2 << 20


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
        names, notes = choose_files(_require_some(_glob(path, "**/*"), source), _card(path), source)
        return _found(path, names, notes)
    if not WILDCARD.search(source.path):
        raise InputError(f"The data file {path} does not exist. Give the path of a file or a folder, or a glob.")
    if source.config or source.split:
        raise InputError(f"{path} is a glob, which chooses its files itself. Remove `config` and `split`.")
    folder = Path(folder_of(source.path))
    return _found(folder, _require_some(_glob(folder, str(path.relative_to(folder))), source), [])


def folder_of(path: str) -> str:
    """The longest start of a glob that is an existing folder, even if it has brackets. Other paths stay as they are."""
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


class _CardLoader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merge keys copy what aliases share, and a few lines of them can fill the memory."""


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
        raise InputError(f"The YAML at the top of {readme} is not valid. Fix it, or give a glob.") from None
    return card if isinstance(card, dict) else {}


def _glob(folder: Path, pattern: str) -> list[str]:
    """The names of the files under the folder that a glob matches. With links, a file may have several."""
    return list(_Search(folder).names("", PurePath(pattern).parts, ()))


def once_each(folder: Path, names: Iterable[str]) -> list[str]:
    """One name for each file, sorted. Its own name wins over a link's, so that a new link changes nothing."""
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
    """A recursive glob that skips links to a folder above, which `glob` would follow until the system gives up."""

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
