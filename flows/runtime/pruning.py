"""`reprise gc` for files: applies the retention rules, but spares champions and whatever another run needs."""

from dataclasses import dataclass, field
from pathlib import Path

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.recipe.schema import Retention
from reprise.artifacts.store.retention import (
    expendable,
    expired_runs,
    inputs_of,
    may_be_retried,
    remove,
    size_of,
    unused_copies,
)
from reprise.artifacts.store.runs import Run, run_lock
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.servers.registry_access import registry_held


@dataclass
class Pruning:
    workspace: Workspace
    rule: Retention
    overrules: bool
    """Whether the rule also holds for a run whose own recipe keeps more."""
    is_dry: bool
    asks_registry: bool = True
    """A dry run can do without MLflow. It then counts the champions too, and so gives an upper bound."""
    freed_bytes: int = 0
    removed: list[dict[str, str]] = field(default_factory=list)
    kept: list[dict[str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def run(self) -> None:
        runs, unreadable = self.workspace.all_runs()
        if unreadable:
            self.problems.append("No file was removed, since a run that cannot be read may need it.")
            return
        expired = expired_runs(runs, self.rule, overrules=self.overrules)
        staying = [run for run in runs if run not in expired and may_be_retried(run)]
        workspace, pruned = self.workspace, set()
        folders = [workspace.snapshots, workspace.tokens, workspace.baselines]
        if self.is_dry and not self.asks_registry:
            for run in expired:
                self._remove_files_of(run)
            pruned = {run.id for run in expired}
            folders.append(workspace.fetched)
        elif expired or unused_copies(workspace.fetched, inputs_of(staying), self.rule):
            try:
                pruned = self._prune_models(expired, staying)
            except RepriseError as error:
                self.problems.append(f"No run was pruned, since the champions are unknown. {error}")
        needed = inputs_of([*staying, *(run for run in expired if run.id not in pruned)])
        for folder in folders:
            for copy in unused_copies(folder, needed, self.rule):
                self._remove(copy, {"kind": "copy"})

    def _prune_models(self, expired: list[Run], staying: list[Run]) -> set[str]:
        with registry_held(self.workspace, "name the champions") as server:
            from reprise.artifacts.tracking.registry import RUN, aliased_versions, fetched_folder, is_in_use

            aliased, needed, pruned = dict(aliased_versions(server)), inputs_of(staying), set()
            # By the run's id: a path may be a link, or be mounted elsewhere here.
            holders = {version.tags.get(RUN): f"it holds {alias}" for alias, version in aliased.items()}
            for run in expired:
                heavy = [path.resolve() for path in expendable(run)]
                users = [user for path, user in needed.items() if any(map(path.is_relative_to, heavy))]
                reason = holders.get(run.id) or (f"run {users[0]} needs it" if users else None)
                if not reason and is_in_use(run.folder, self.workspace):
                    reason = "its model is being served"
                if any(run.folder.glob("promote/*")) and not server.find_run(run.id):
                    reason = "this MLflow does not know it, so it may be a champion in another"
                if reason := reason or self._prune(run):
                    self.kept.append({"kind": "run", "name": run.id, "reason": reason})
                else:
                    pruned.add(run.id)
            champions = [fetched_folder(version, self.workspace).resolve() for version in aliased.values()]
            for copy in unused_copies(self.workspace.fetched, [*needed, *champions], self.rule):
                if not is_in_use(copy, self.workspace):
                    self._remove(copy, {"kind": "copy"})
        return pruned

    def _prune(self, run: Run) -> str | None:
        """Gives the reason if it stays."""
        try:
            with run_lock(run.folder):
                if Run.open(run.folder).record.progress != run.record.progress:
                    return "it has just been retried"
                self._remove_files_of(run)
        except InputError:
            return "it is being retried"
        return None

    def _remove_files_of(self, run: Run) -> None:
        for path in expendable(run):
            self._remove(path, {"kind": "files", "run": run.id})

    def _remove(self, path: Path, entry: dict[str, str]) -> None:
        try:
            size = size_of(path)
            if not self.is_dry:
                remove(path)
        except OSError as error:
            self.problems.append(f"Cannot remove {path}: {error.strerror}.")
        else:
            self.freed_bytes += size
            self.removed.append(entry | {"name": str(path)})
