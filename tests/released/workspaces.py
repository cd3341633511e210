"""The workspaces that releases have written, each with the project that it was run from."""

import tarfile
from pathlib import Path

from reprise.artifacts.store.runs import RECORD
from reprise.artifacts.store.workspace import Workspace

FOLDER = Path(__file__).parent
ARCHIVES = sorted(FOLDER.glob("format-*.tar.xz"))
WRITTEN_IN = Path("/tmp/reprise-released")
BACKENDS = ("megatron", "fsdp")
STEPS = 2


def unpack(archive, root):
    with tarfile.open(archive) as tar:
        tar.extractall(root, filter="data")
    for record in root.glob(f"workspace/runs/*/{RECORD}"):  # a recipe's paths are absolute
        record.write_text(record.read_text().replace(str(WRITTEN_IN), str(root)))
    return Workspace(root / "workspace")


def run_on(workspace, backend):
    runs, warnings = workspace.all_runs()
    assert warnings == []
    (run,) = [each for each in runs if each.recipe.train.backend == backend]
    return run
