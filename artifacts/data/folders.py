"""The files of a user's folder. Links are followed, but never in a circle, and no file counts twice."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from reprise.artifacts.errors import InputError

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
