"""A stage's manifest: written last, it is the only evidence that the stage has a result."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.digests import FileDigests, digest_of
from reprise.artifacts.files.documents import DamagedError, Document

MANIFEST = "manifest.json"
LOGS = "logs"


class Manifest(Document):
    stage: str
    fingerprint: str
    reads: dict[str, Any]
    """Everything that the result depends on. The fingerprint is its digest."""
    output: dict[str, Any]
    files: dict[str, str]
    metrics: dict[str, float]
    code: str
    finished: float

    @property
    def digest(self) -> str:
        """Names the result by its content, for the fingerprints of later stages."""
        return digest_of(self.files)

    def damaged_files(self, folder: Path, digests: FileDigests) -> list[str]:
        return [
            name
            for name, digest in self.files.items()
            if not (folder / name).is_file() or digests.of(folder / name) != digest
        ]


def output_digests(folder: Path, digests: FileDigests) -> dict[str, str]:
    outputs = [path for path in files_under(folder) if path.relative_to(folder).parts[0] not in (LOGS, MANIFEST)]
    return digests.by_name(folder, outputs)


def verified_manifest(folder: Path, digests: FileDigests) -> Manifest | None:
    """The manifest, or None if the stage never finished. Raises DamagedError if its files have changed."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = Manifest.read(folder / MANIFEST)
    if damaged := manifest.damaged_files(folder, digests):
        raise DamagedError(f"{damaged[0]} is missing or was altered")
    return manifest


def discard_damage(folder: Path, digests: FileDigests) -> None:
    """Removes the manifest and the files that fail it. The others stay, so that training can go on from them."""
    with suppress(DamagedError):
        for name in Manifest.read(folder / MANIFEST).damaged_files(folder, digests):
            (folder / name).unlink(missing_ok=True)
    (folder / MANIFEST).unlink()
