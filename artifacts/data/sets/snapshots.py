"""Copies of a source's files, each in a folder named by its digest. Runs share them."""

import shutil
import tempfile
from pathlib import Path

from reprise.artifacts.data.readers.locating import locate_files
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import files_under, flush
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.recipe.sections.data import Source
from reprise.artifacts.store.workspace import Workspace


def take_snapshot(source: Source, workspace: Workspace) -> tuple[Path, list[str]]:
    """A file for a file, and else a folder. With what the user should know about the choice of files."""
    found = locate_files(source)
    is_file = source.is_one_file and found.files == [Path(source.path)]
    workspace.snapshots.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=workspace.snapshots, prefix=".") as scratch:
        draft = Path(scratch, found.files[0].name if is_file else "files")
        copies = [draft if is_file else draft / file.relative_to(found.folder) for file in found.files]
        for file, copy in zip(found.files, copies, strict=True):
            _copy(file, copy)
        snapshot = workspace.snapshots / _digest(draft, workspace) / draft.name
        if not is_intact(snapshot, workspace):
            snapshot.parent.mkdir(exist_ok=True)
            for copy in copies:
                flush(copy)
            shutil.rmtree(snapshot, ignore_errors=True)  # a damaged folder
            try:
                draft.replace(snapshot)
            except OSError:
                if not is_intact(snapshot, workspace):  # else another run was quicker
                    raise
    snapshot.parent.touch()  # `gc` leaves a fresh one, which no record may name yet
    return snapshot, found.notes


def is_intact(snapshot: Path, workspace: Workspace) -> bool:
    return snapshot.exists() and _digest(snapshot, workspace) == snapshot.parent.name


def _digest(copy: Path, workspace: Workspace) -> str:
    digests = workspace.digests
    return digests.of(copy) if copy.is_file() else digest_of(digests.by_name(copy, files_under(copy)))


def _copy(file: Path, copy: Path) -> None:
    try:
        before = file.stat()
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        is_steady = (before.st_size, before.st_mtime_ns) == (copy.stat().st_size, file.stat().st_mtime_ns)
    except OSError as error:
        raise InputError(f"Cannot copy {file}: {error.strerror}. Check the path, and the disk's room.") from None
    if not is_steady:
        raise InputError(f"{file} is being written. Write it under another name, and then rename it.")
