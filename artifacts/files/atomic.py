"""Reading a user's text, and writing files that appear whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from reprise.artifacts.errors import InputError


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark. All line ends become "\\n"."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def require_utf8_name(path: Path | str) -> None:
    """Records and logs are UTF-8, and could not name such a file."""
    shown = os.fsencode(path).decode(errors="backslashreplace")
    if shown != str(path):
        raise InputError(f"The name of {shown} is not UTF-8. Rename it, as with `convmv`.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with replacing(path) as draft:
        draft.touch(0o600 if private else 0o666)
        draft.write_text(text, encoding="utf-8")


def link_folder(source: Path, target: Path) -> None:
    """A copy that appears whole. Its files are hard links, which is safe since no stored file is changed in place."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        shutil.copytree(source, draft, symlinks=True, copy_function=_link)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without links, or another user's file
        shutil.copy2(source, target)


def flush_folder(folder: Path) -> None:
    """Makes its files and their names outlast a power cut."""
    for path in [*folder.rglob("*"), folder]:
        flush(path)


@contextmanager
def flushing_in_background() -> Iterator[Callable[[Path], None]]:
    """Yields a `flush` that does not wait, so the disk works while the next file is made."""

    def flush_and_forget(path: Path) -> None:
        flush(path)
        # A large model would otherwise push everything else out of the page cache.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(1) as worker:
        flushes = []
        yield lambda path: flushes.append(worker.submit(flush_and_forget, path))
        for each in flushes:
            each.result()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
