"""Room on a disk, in words that a user can act on."""

import shutil
from pathlib import Path


def amount(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6)
    return f"{size / scale:.1f} {unit}"


def free_bytes(path: Path) -> int:
    """On the disk that `path` is on, or would be."""
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def describe_room(path: Path, needed: int) -> str:
    return f"It needs {amount(needed)}, and the disk of {path} has {amount(free_bytes(path))} free."
