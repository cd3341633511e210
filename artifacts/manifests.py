"""A stage's manifest: written last, it is the only evidence that the stage has a result."""

from pathlib import Path
from typing import Any

from reprise.artifacts.digests import FileDigests, digest_of
from reprise.artifacts.documents import DamagedError, Document
from reprise.artifacts.files import files_under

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


def output_digests(folder: Path, digests: FileDigests) -> dict[str, str]:
    outputs = [path for path in files_under(folder) if path.relative_to(folder).parts[0] not in (LOGS, MANIFEST)]
    return digests.by_name(folder, outputs)


def verified_manifest(folder: Path, digests: FileDigests) -> Manifest | None:
    """The manifest, or None if the stage never finished. Raises DamagedError if its files have changed."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = Manifest.read(folder / MANIFEST)
    for name, digest in manifest.files.items():
        if not (folder / name).is_file():
            raise DamagedError(f"{name} is missing")
        if digests.of(folder / name) != digest:
            raise DamagedError(f"{name} was altered")
    return manifest
