"""Reading text as people save it, and writing files that appear whole or not at all."""

import codecs
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from reprise.artifacts.errors import InputError


def read_text(path: Path) -> str:
    """The file's text with "\\n" line ends, from UTF-8, UTF-16 or Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        text = _decode(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not readable text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    if b"\0" in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        # A file that has valid multi-byte characters too is damaged UTF-8, not another encoding.
        if not raw.decode("utf-8", "ignore").isascii():
            raise
        return raw.decode("cp1252")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with replacing(path) as draft:
        draft.touch(0o600 if private else 0o666)
        draft.write_text(text, encoding="utf-8")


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
