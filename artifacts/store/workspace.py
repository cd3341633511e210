"""The workspace: the one folder in which Reprise keeps everything, closed to the machine's other users."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.digests import FileDigests
from reprise.artifacts.files.documents import DamagedError, Document
from reprise.artifacts.files.locks import locked
from reprise.artifacts.store.runs import RECORD, Run, RunRecord, RunStatus, summarise

HOME_VARIABLE = "REPRISE_HOME"
RecordT = TypeVar("RecordT", bound=RunStatus)
_PRIVATE = (
    *("runs", "baselines", "services", "logs", "snapshots", "tokens", "fetched", "series", "notices", "unsettled"),
    *("digests", "served", "comparisons", "twins", "rehearsals", "templates"),
)
# Several workspaces may link to one folder of engine environments.
_HARMLESS = ("images", "code", "site.yaml", "owner.json", "owner.lock", "registry.lock", "reserve")
_SHARED_ON_PURPOSE = stat.S_ISGID | stat.S_IWGRP


class _Owner(Document):
    id: str


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.runs = root / "runs"
        self.images = root / "images"
        self.code = root / "code"
        self.baselines = root / "baselines"
        self.services = root / "services"
        self.logs = root / "logs"
        self.snapshots = root / "snapshots"
        self.tokens = root / "tokens"
        self.templates = root / "templates"
        self.fetched = root / "fetched"
        self.series = root / "series"
        self.notices = root / "notices"
        self.unsettled = root / "unsettled"
        self.registry_lock = root / "registry.lock"
        self.digests = FileDigests(root / "digests")

    @property
    def id(self) -> str:
        """Marks what it makes on shared servers. It is random, as two users can have the same name and path."""
        file = self.root / "owner.json"
        with locked(file.with_suffix(".lock")):
            if not file.exists():
                _Owner(id=secrets.token_hex(8)).write(file)
        return _Owner.read(file).id

    @staticmethod
    def named_root() -> Path:
        return Path(os.environ.get(HOME_VARIABLE) or "~/.reprise").expanduser().absolute()

    @classmethod
    def from_environment(cls) -> "Workspace":
        root = cls.named_root()
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
            _keep_private(root)
        except OSError as error:
            raise InputError(
                f"Cannot write to the workspace {root}: {error.strerror}. Set {HOME_VARIABLE} to a folder of yours."
            ) from None
        return cls(root)

    def find_run(self, name: str) -> Run:
        """The only run with this name, or else with an id that starts so."""
        matches = [folder for folder in self._run_folders() if name and folder.name.startswith(name)]
        if [folder.name for folder in matches] != [name]:
            matches = [folder for folder, record in self._records(RunStatus)[0] if record.name == name] or matches
        if len(matches) != 1:
            problem = "Several runs start with, or are named," if matches else "There is no run"
            raise InputError(f"{problem} `{name}` in {self.root}. `reprise status` lists the runs.")
        return Run.open(matches[0])

    def find_result(self, name: str) -> Run:
        """As `find_run`, but a sweep stands for its winner."""
        if not (sweep := (run := self.find_run(name)).record.sweep):
            return run
        if not sweep.winner:
            raise InputError(f"The sweep {run.id} has no winner yet. `reprise runs --sweep {run.id}` lists its trials.")
        return self.find_run(sweep.winner)

    def all_runs(self) -> tuple[list[Run], list[str]]:
        """The runs, newest first, and a warning for each that cannot be read."""
        records, warnings = self._records(RunRecord)
        return [Run(folder, record) for folder, record in records], warnings

    def summaries(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Like `all_runs`, but quicker, since it does not validate their recipes."""
        records, warnings = self._records(RunStatus)
        return [summarise(folder, record) for folder, record in records], warnings

    def _records(self, kind: type[RecordT]) -> tuple[list[tuple[Path, RecordT]], list[str]]:
        records, warnings = [], []
        for folder in self._run_folders():
            try:
                records.append((folder, kind.read(folder / RECORD)))
            except FileNotFoundError:
                continue  # `gc` has just removed it
            except (DamagedError, InputError) as error:
                warnings.append(str(error))
        return sorted(records, key=lambda each: each[1].created, reverse=True), warnings

    def _run_folders(self) -> list[Path]:
        return [record.parent for record in self.runs.glob(f"*/{RECORD}")]


def _keep_private(root: Path) -> None:
    """Closes the workspace to the machine's other users.

    A root that is not ours alone, such as a volume's or /tmp, stays as it is, and each of our folders is closed.
    """
    if not root.stat().st_mode & stat.S_ISVTX and all(each.name in _PRIVATE + _HARMLESS for each in root.iterdir()):
        _close(root)
    is_open = root.stat().st_mode != _closed(root.stat().st_mode)
    for folder in (root / name for name in _PRIVATE):
        if is_open or folder.is_symlink():  # which leads out of the root
            with suppress(FileExistsError):
                folder.mkdir()
            _close(folder)


def _close(folder: Path) -> None:
    with suppress(OSError):  # it is another user's, or its file system has no modes
        if (mode := folder.stat().st_mode) != _closed(mode):
            folder.chmod(stat.S_IMODE(_closed(mode)))


def _closed(mode: int) -> int:
    """`chmod g+ws` is how a folder is given to a group, as for nodes that run as another user."""
    is_shared = mode & _SHARED_ON_PURPOSE == _SHARED_ON_PURPOSE
    return mode & ~(stat.S_IRWXO if is_shared else stat.S_IRWXO | stat.S_IRWXG)
