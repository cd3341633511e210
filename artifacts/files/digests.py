"""SHA-256 digests of values and files, and a description of why two fingerprints differ."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from reprise.artifacts.files.atomic import write_text

_WORTH_CACHING_BYTES = 16 << 20


def digest_of(value: object) -> str:
    """The digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class FileDigests:
    """Digests of files. A large file is read again only after something has written to it."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache

    def of(self, path: Path) -> str:
        stat = path.stat()
        if stat.st_size < _WORTH_CACHING_BYTES:
            return _hash_file(path)
        # Unlike the modification time, the change time cannot be set back by a copying tool.
        stamp = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        entry = self._cache / digest_of(stamp)
        if not entry.exists():
            write_text(entry, _hash_file(path))
        return entry.read_text()

    def by_name(self, folder: Path, files: Iterable[Path]) -> dict[str, str]:
        return {path.relative_to(folder).as_posix(): self.of(path) for path in files}


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(4 << 20):
            digest.update(block)
    return digest.hexdigest()


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """A phrase for each key whose value has changed."""
    return [
        f"`{key}` was {_shown(before.get(key))} and is {_shown(after.get(key))}"
        for key in sorted(before.keys() | after.keys())
        if _plain(before.get(key)) != _plain(after.get(key))
    ]


def _plain(value: Any) -> Any:
    """As it comes back from JSON."""
    return list(value) if isinstance(value, tuple) else value


def _shown(value: Any) -> str:
    is_digest = isinstance(value, str) and len(value) == 64 and value.isalnum()
    return "not set" if value is None else f"{value[:12]}…" if is_digest else str(value)
