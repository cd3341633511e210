"""How the RayCluster of a crashed run gets deleted: by a watcher process, or else by `reprise gc`.

Usage: python -m reprise.engines.pools.kuberay.expiry FOLDER NAME

The watcher is detached, so it outlives a flow that crashes. It renews the cluster's expiry label while the flow or a
job lives, and deletes the cluster once that time has passed. If it dies too, `reprise gc` applies the same rule.
"""

import sys
import time
from contextlib import suppress
from pathlib import Path

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.files.documents import Document
from reprise.artifacts.store.runs import run_lock
from reprise.engines.pools.base import PoolGc, pool_lease
from reprise.engines.pools.kuberay.manifest import RUN_LABEL, expiring_in, has_expired, owned_by
from reprise.engines.pools.kuberay.namespace import Access, Namespace, Resource
from reprise.engines.pools.kuberay.status import ClusterStatus
from reprise.engines.system.processes import ProcessId, end_processes

RECORD = "kuberay.json"
_RENEWALS_PER_GRACE = 5
_GIVE_UP_SECONDS = 24 * 3600


class ClusterRecord(Document):
    """The record of a run's RayCluster. It is written before the cluster is created, and removed only after it."""

    access: Access
    name: str
    shape: str
    """A digest of the manifest, without its name and labels."""
    grace_seconds: int
    watcher: ProcessId | None = None

    def stop_watcher(self) -> None:
        if self.watcher and (process := self.watcher.find()):
            end_processes([process], patience=2)


def _watch(folder: Path, name: str) -> None:
    last_success = time.monotonic()
    while time.monotonic() - last_success < _GIVE_UP_SECONDS or pool_lease(folder).is_wanted():
        try:
            record = ClusterRecord.read(folder / RECORD)
            time.sleep(record.grace_seconds / _RENEWALS_PER_GRACE)
            if record.name != name or not _renew_or_delete(record, folder):
                return
            last_success = time.monotonic()
        except FileNotFoundError:
            return
        except RepriseError as error:
            print(time.strftime("%F %T"), error, flush=True)
            time.sleep(1)


def _renew_or_delete(record: ClusterRecord, folder: Path) -> bool:
    """Returns whether the cluster is still there."""
    namespace = Namespace(record.access)  # anew, as credentials rotate
    if (cluster := namespace.cluster(record.name)) is None:
        return False
    if _is_in_use(namespace, cluster, folder):
        namespace.label(record.name, expiring_in(record.grace_seconds))
        return True
    return not (has_expired(cluster) and delete_unchanged(namespace, cluster))


def collect_namespace(gc: PoolGc, access: Access) -> None:
    """Deletes the workspace's expired clusters in one namespace, and the records of those that are gone."""
    namespace = Namespace(access)
    for cluster in namespace.clusters(owned_by(gc.workspace)):
        name, run_id = cluster["metadata"]["name"], cluster["metadata"]["labels"].get(RUN_LABEL, "")
        entry = {"kind": "kuberay", "name": name, "namespace": namespace.name, "run": run_id}
        folder = next((run.cluster_folder for run in gc.runs if run.id == run_id), None)
        if reason := _delete_if_expired(gc, namespace, cluster, folder):
            gc.kept.append(entry | {"reason": reason})
        else:
            gc.removed.append(entry)
    for run in gc.runs:
        if not gc.is_dry and (file := run.cluster_folder / RECORD).exists():
            with suppress(InputError), run_lock(run.folder):
                record = ClusterRecord.read(file)
                if record.access == access and namespace.cluster(record.name) is None:
                    record.stop_watcher()
                    file.unlink()


def _delete_if_expired(gc: PoolGc, namespace: Namespace, cluster: Resource, folder: Path | None) -> str | None:
    """Returns the reason if the cluster is kept."""
    if not has_expired(cluster):
        return "it has not expired"
    try:
        if _is_in_use(namespace, cluster, folder):
            return "its flow or a job is alive"
    except RepriseError as error:
        gc.problems.append(f"{cluster['metadata']['name']} has expired, but may have a live job. {error}")
        return "its jobs cannot be listed"
    return None if gc.is_dry or delete_unchanged(namespace, cluster) else "it has just changed"


def _is_in_use(namespace: Namespace, cluster: Resource, folder: Path | None) -> bool:
    """Raises EngineError if a head runs but cannot be asked, as a job may then be alive."""
    if folder and pool_lease(folder).is_wanted():
        return True
    status = ClusterStatus(namespace, cluster)
    if not status.has_running_head:
        return False
    if (api := status.jobs_api()) is None:
        raise EngineError("Its head runs, but KubeRay gives no address or no token for it.")
    return bool(api.live_jobs())


def delete_unchanged(namespace: Namespace, cluster: Resource) -> bool:
    """Deletes the cluster unless it has changed since it was read, as it does when a retry takes it over."""
    return namespace.delete(cluster["metadata"]["name"], cluster["metadata"]["resourceVersion"])


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), sys.argv[2])
