"""Keeps a workspace from the machine's other users."""

import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_SHARED_ON_PURPOSE = stat.S_ISGID | stat.S_IWGRP


def keep_private(root: Path, folders: Collection[str], others: Collection[str]) -> None:
    """`folders` are ours and private. `others` are the rest of the names that we give to things in `root`.

    A root that is not ours alone, such as a volume's or /tmp, stays as it is, and each of our folders is closed.
    """
    is_ours = not root.stat().st_mode & stat.S_ISVTX and all(
        each.name in folders or each.name in others for each in root.iterdir()
    )
    if is_ours:
        _close(root)
    is_open = root.stat().st_mode != _closed(root.stat().st_mode)
    for folder in (root / name for name in folders):
        if is_open or folder.is_symlink():  # which leads out of the root
            with suppress(FileExistsError):
                folder.mkdir()
            _close(folder)


def _close(folder: Path) -> None:
    with suppress(OSError):  # it is another user's, or its file system has no modes
        if (mode := folder.stat().st_mode) != _closed(mode):
            folder.chmod(stat.S_IMODE(_closed(mode)))


def _closed(mode: int) -> int:
    """`chmod g+ws` is how a folder is given to a group, as for nodes that run as another user."""
    is_shared = mode & _SHARED_ON_PURPOSE == _SHARED_ON_PURPOSE
    return mode & ~(stat.S_IRWXO if is_shared else stat.S_IRWXO | stat.S_IRWXG)
