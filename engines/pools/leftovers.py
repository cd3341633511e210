"""What runs that crashed have left of their pools."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.store.runs import Run, sole_writer
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.pools import existing, local
from reprise.engines.pools.base import pool_lease
from reprise.engines.pools.kuberay import expiry
from reprise.engines.pools.kuberay.manifest import RUN_LABEL, has_expired, owned_by
from reprise.engines.pools.kuberay.namespace import Access, Namespace, Resource
from reprise.engines.pools.kuberay.pool import forget_kuberay, release_kuberay

_RELEASES = {"local": local.release_pool, "existing": existing.release_existing, "kuberay": release_kuberay}


def release_pools(folder: Path, log_warning: Callable[[str], None], but: str | None = None) -> bool:
    """Releases what a run's folder records, with any job on it, except for the kind `but`. Tells if any was live."""
    was_live = False
    for kind, release in _RELEASES.items():
        try:
            was_live |= kind != but and release(folder)
        except RepriseError as error:
            log_warning(f"the {kind} pool that {folder} records could not be released. {error}")
    return was_live


@dataclass
class Sweep:
    """Removes what has expired, and never a pool with a live flow or job."""

    workspace: Workspace
    is_dry: bool = False
    freed_bytes: int = 0
    removed: list[dict[str, str]] = field(default_factory=list)
    kept: list[dict[str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def run(self, more_places: Iterable[Access]) -> None:
        runs, self.problems = self.workspace.all_runs()
        places = list(more_places)
        for run in runs:
            try:
                if (record := run.cluster_folder / expiry.RECORD).exists():
                    places.append(expiry.Rental.read(record).access)
                self._sweep_local(run)
            except RepriseError as error:
                self.problems.append(f"Run {run.id}: {error}")
        for access in dict.fromkeys(places):
            try:
                self._sweep_namespace(access, runs)
            except RepriseError as error:
                self.problems.append(str(error))

    def _sweep_local(self, run: Run) -> None:
        folder = run.cluster_folder
        if not (folder / local.RECORD).exists() or pool_lease(folder).is_wanted():
            return
        with suppress(InputError), sole_writer(run.folder):  # a retry may be about to take it over
            if (freed := local.remove_if_ended(folder, is_dry=self.is_dry)) is not None:
                self.freed_bytes += freed
                self.removed.append({"kind": "local", "name": str(folder), "run": run.id})

    def _sweep_namespace(self, access: Access, runs: list[Run]) -> None:
        namespace = Namespace(access)
        for cluster in namespace.clusters(owned_by(self.workspace.root)):
            name, run = cluster["metadata"]["name"], cluster["metadata"]["labels"].get(RUN_LABEL, "")
            entry = {"kind": "kuberay", "name": name, "namespace": namespace.name, "run": run}
            folder = next((each.cluster_folder for each in runs if each.id == run), None)
            if reason := self._delete(namespace, cluster, folder):
                self.kept.append(entry | {"reason": reason})
            else:
                self.removed.append(entry)
        for each in runs:
            if not self.is_dry and (record := each.cluster_folder / expiry.RECORD).exists():
                with suppress(InputError), sole_writer(each.folder):
                    rental = expiry.Rental.read(record)
                    if rental.access == access and namespace.cluster(rental.name) is None:
                        forget_kuberay(each.cluster_folder)

    def _delete(self, namespace: Namespace, cluster: Resource, folder: Path | None) -> str | None:
        """Gives the reason if it stays."""
        if not has_expired(cluster):
            return "it has not expired"
        try:
            if expiry.is_in_use(namespace, cluster, folder):
                return "its flow or a job is alive"
        except RepriseError as error:
            self.problems.append(f"{cluster['metadata']['name']} has expired, but may have a live job. {error}")
            return "its jobs cannot be listed"
        return None if self.is_dry or expiry.delete_unchanged(namespace, cluster) else "it has just changed"
