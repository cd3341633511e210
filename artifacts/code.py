"""A frozen copy of the package for the jobs. Images hold dependencies only."""

import shutil
import tempfile
from pathlib import Path

import reprise
from reprise.artifacts.digests import digest_of
from reprise.artifacts.workspace import Workspace


def store_code(workspace: Workspace) -> Path:
    """A folder for PYTHONPATH, named by its digest. Editing or upgrading Reprise cannot touch a running job."""
    package = Path(reprise.__file__).parent
    sources = [package / "__init__.py"]
    for part in ("artifacts", "engines"):
        sources += sorted((package / part).rglob("*.py"))
    stored = workspace.code / digest_of(workspace.digests.by_name(package, sources))[:16]
    if not stored.exists():
        workspace.code.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=workspace.code) as scratch:
            draft = Path(scratch) / "draft"
            for source in sources:
                target = draft / "reprise" / source.relative_to(package)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            try:
                draft.rename(stored)
            except OSError:
                if not stored.exists():  # else another run has just stored the same
                    raise
    return stored
