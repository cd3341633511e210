"""Room on a disk, in words that a user can act on."""

import os
import re
import shutil
from pathlib import Path

DESCRIBED_DISK = re.compile(r"the disk of (?P<folder>/.*?) has (?:only )?[\d.]+ [MG]B free")
"""Finds what `describe_room` and the doctor say, also in a message that has come from a job."""
_RESERVE, _RESERVE_BYTES = "reserve", 16 << 20


def amount(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6)
    return f"{size / scale:.1f} {unit}"


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110 (Path's may raise)


def free_bytes(path: Path) -> int:
    """On the disk that `path` is on, or would be."""
    return shutil.disk_usage(nearest_existing(path)).free


def describe_room(path: Path, needed: int) -> str:
    return f"It needs {amount(needed)}, and the disk of {path} has {amount(free_bytes(path))} free."


def keep_reserve(workspace: Path) -> None:
    """Room that is given up when the disk is full, so that the failure can be recorded and `gc` can start MLflow."""
    file = workspace / _RESERVE
    with file.open("ab") as reserve:
        try:
            os.posix_fallocate(reserve.fileno(), 0, _RESERVE_BYTES)
        except OSError as error:
            release_reserve(workspace)
            raise OSError(error.errno, error.strerror, str(file)) from None


def release_reserve_if_full(workspace: Path) -> None:
    if free_bytes(workspace) < _RESERVE_BYTES:
        release_reserve(workspace)


def release_reserve(workspace: Path) -> None:
    (workspace / _RESERVE).unlink(missing_ok=True)
