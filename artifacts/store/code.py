"""A frozen copy of the package, and of its plugins, for the jobs. Images hold dependencies only."""

import json
import shutil
import subprocess
import tempfile
from contextlib import suppress
from importlib.metadata import EntryPoint, distribution, entry_points
from importlib.util import find_spec
from pathlib import Path

import reprise
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.store.workspace import Workspace

_VERSION = "version.txt"


def store_code(workspace: Workspace) -> Path:
    """A folder for PYTHONPATH, named by its digest. Editing or upgrading Reprise cannot touch a running job."""
    sources, declared, installed = _own_sources(), "", entry_points()
    for group in sorted(group for group in installed.groups if group.startswith("reprise.")):
        declared += f"[{group}]\n"
        for plugin in installed.select(group=group):
            sources |= _sources_of(plugin)
            declared += f"{plugin.name} = {plugin.value}\n"
    digests = {name: workspace.digests.of(source) for name, source in sources.items()}
    stored = workspace.code / digest_of([digests, declared])[:16]
    if not stored.exists():
        workspace.code.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=workspace.code) as scratch:
            draft = Path(scratch) / "draft"
            for name, source in sources.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, draft / name)
            metadata = draft / "reprise_plugins-0.dist-info"
            write_text(metadata / "METADATA", "Metadata-Version: 2.1\nName: reprise-plugins\nVersion: 0\n")
            write_text(metadata / "entry_points.txt", declared)
            write_text(draft / _VERSION, _installed_version())
            try:
                draft.rename(stored)
            except OSError:
                if not stored.exists():  # else another run has just stored the same
                    raise
    return stored


def code_version(stored: Path) -> str | None:
    """The release, with the commit if it came from git, of the Reprise that stored this code first."""
    return (stored / _VERSION).read_text() if (stored / _VERSION).exists() else None


def _installed_version() -> str:
    installed = distribution("reprise")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    if origin.get("dir_info", {}).get("editable"):
        with suppress(OSError, subprocess.SubprocessError):
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            here = Path(reprise.__file__).parent
            commit = subprocess.check_output(describe, cwd=here, text=True, stderr=subprocess.DEVNULL, timeout=10)
    return f"{installed.version}+{commit.strip()}" if commit else installed.version


def _own_sources() -> dict[str, Path]:
    package = Path(reprise.__file__).parent
    sources = {"reprise/__init__.py": package / "__init__.py"}
    for part in ("artifacts", "engines"):
        sources |= _python_files(f"reprise/{part}", package / part)
    return sources


def _sources_of(plugin: EntryPoint) -> dict[str, Path]:
    """The Python files of its top-level package. What that imports must be in the engine environment."""
    name = plugin.module.partition(".")[0]
    spec = find_spec(name)
    if spec and spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        return {own: file for folder in folders for own, file in _python_files(name, folder).items()}
    return {Path(spec.origin).name: Path(spec.origin)} if spec and spec.origin else {}


def _python_files(name: str, folder: Path) -> dict[str, Path]:
    return {f"{name}/{file.relative_to(folder).as_posix()}": file for file in folder.rglob("*.py")}
