"""Explains a failure that a full disk caused: which folder is full, and how much `reprise gc` would free."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files.disk import DESCRIBED_DISK, amount, free_bytes, nearest_existing, release_reserve
from reprise.artifacts.recipe.schema import Retention
from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace
from reprise.flows.recipe_files import SITE_ONLY, read_recipe
from reprise.flows.runtime.pruning import Pruning

_FULL_BYTES = 1 << 20
_GC = "`reprise gc` would free"
# As text, since that is how a job's errors arrive. Python's own name the file, if they know it.
_NO_SPACE = re.compile(
    r"(?:No space left on device|Disk quota exceeded|database or disk is full)(?:: (['\"])(?P<file>/.*?)\1)?"
)


def explain_full_disk(error: BaseException) -> str | None:
    """None if the error has another cause. Gives up the workspace's reserve if that is where room is short."""
    workspace, texts = Workspace(Workspace.named_root()), [str(each) for each in _with_causes(error)]
    signs = [found for text in texts for found in _NO_SPACE.finditer(text)]
    if _GC in texts[0]:  # it has been explained
        return None
    if described := DESCRIBED_DISK.search(texts[0]):  # it says itself how much room it needs
        return f"{texts[0]} {_what_gc_frees(workspace, Path(described['folder']))}"

    tightest = min(_usual_folders(workspace), key=free_bytes)
    if file := next((Path(os.path.normpath(each["file"])) for each in signs if each["file"]), None):
        folder = workspace.root if file.is_relative_to(workspace.root) and _is_with(workspace, file) else file.parent
    elif signs or (free_bytes(tightest) < _FULL_BYTES and not isinstance(error, InputError)):
        folder = tightest
    else:
        return None
    place = f"the workspace {folder}" if folder == workspace.root else folder
    state = "has reached your quota" if any("quota" in each[0] for each in signs) else "is full"
    problem = f"The disk of {place} {state}: {amount(free_bytes(folder))} is free. {_what_gc_frees(workspace, folder)}"
    problem += f" Make room, or set {HOME_VARIABLE} to a larger disk." if folder == workspace.root else " Make room."
    # An engine that cannot write, not even to its log, fails in ways of its own.
    return problem if signs else f"{problem}\nThat may be the cause of this: {texts[0] or type(error).__name__}"


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _usual_folders(workspace: Workspace) -> list[Path]:
    """Where Reprise and its libraries write. Of those on one disk, the first stands for all."""
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME") or "~/.cache/huggingface"
    temporary = tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"  # `gettempdir` would write, and move on
    folders = [workspace.root, workspace.services, workspace.images, Path(temporary), Path(cache).expanduser()]
    return list({_disk_of(folder): folder for folder in reversed(folders)}.values())[::-1]


def _disk_of(path: Path) -> int:
    return nearest_existing(path).stat().st_dev


def _is_with(workspace: Workspace, path: Path) -> bool:
    return _disk_of(path) == _disk_of(workspace.root)


def _what_gc_frees(workspace: Workspace, folder: Path) -> str:
    if not _is_with(workspace, folder):
        return f"{_GC} nothing there, since the workspace is on another disk."
    release_reserve(workspace.root)
    with suppress(RepriseError, OSError):
        rule = read_recipe(SITE_ONLY, [], Path()).retention
        due = _bytes_freed(workspace, rule, overrules=False)
        most = _bytes_freed(workspace, Retention(runs=0, days=0), overrules=True)
        freed = f"{_GC} {f'up to {amount(due)}' if due else 'nothing'}"
        if most > due:
            freed += f", and with `retention.runs=0 retention.days=0` up to {amount(most)}"
        return f"{freed}."
    return f"{_GC} what its `--dry-run` lists."


def _bytes_freed(workspace: Workspace, rule: Retention, *, overrules: bool) -> int:
    """Only MLflow knows which runs hold a champion, and it may not start on a full disk."""
    pruning = Pruning(workspace, rule, overrules, is_dry=True, asks_registry=False)
    pruning.run()
    return pruning.freed_bytes
