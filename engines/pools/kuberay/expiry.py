"""When a RayCluster may go, and the process that watches for that moment.

Usage: python -m reprise.engines.pools.kuberay.expiry FOLDER NAME

The process is detached, so it outlives a flow that crashes. It renews the cluster's expiry while the flow or a job
lives, and deletes the cluster once that has passed. `reprise gc` applies the same rule if it has died too.
"""

import sys
import time
from pathlib import Path

from reprise.artifacts.errors import EngineError, RepriseError
from reprise.artifacts.files.documents import Document
from reprise.engines.pools.base import pool_lease
from reprise.engines.pools.kuberay.manifest import expiring_in, has_expired
from reprise.engines.pools.kuberay.namespace import Access, ClusterView, Namespace, Resource
from reprise.engines.system.processes import ProcessId

RECORD = "kuberay.json"
_RENEWALS_PER_GRACE = 5
_GIVE_UP_SECONDS = 24 * 3600


class Rental(Document):
    """Written before the cluster is created, and removed only when that has gone."""

    access: Access
    name: str
    shape: str
    """A digest of the manifest, without its name and labels."""
    grace_seconds: int
    watcher: ProcessId | None = None


def is_in_use(namespace: Namespace, cluster: Resource, folder: Path | None) -> bool:
    """Raises EngineError if a head runs but cannot be asked, as a job may then be alive."""
    if folder and pool_lease(folder).is_wanted():
        return True
    view = ClusterView(namespace, cluster)
    if not view.has_running_head:
        return False
    if (api := view.jobs_api()) is None:
        raise EngineError("Its head runs, but KubeRay gives no address or no token for it.")
    return bool(api.live_jobs())


def delete_unchanged(namespace: Namespace, cluster: Resource) -> bool:
    """A retry that has taken the cluster over since it was read has renewed its label, and so keeps it."""
    return namespace.delete(cluster["metadata"]["name"], cluster["metadata"]["resourceVersion"])


def _tend(rental: Rental, folder: Path) -> bool:
    """Tells whether the cluster is still there."""
    namespace = Namespace(rental.access)  # anew, as credentials rotate
    if (cluster := namespace.cluster(rental.name)) is None:
        return False
    if is_in_use(namespace, cluster, folder):
        namespace.label(rental.name, expiring_in(rental.grace_seconds))
        return True
    return not (has_expired(cluster) and delete_unchanged(namespace, cluster))


def watch(folder: Path, name: str) -> None:
    last_success = time.monotonic()
    while time.monotonic() - last_success < _GIVE_UP_SECONDS or pool_lease(folder).is_wanted():
        try:
            rental = Rental.read(folder / RECORD)
            time.sleep(rental.grace_seconds / _RENEWALS_PER_GRACE)
            if rental.name != name or not _tend(rental, folder):
                return
            last_success = time.monotonic()
        except FileNotFoundError:
            return
        except RepriseError as error:
            print(time.strftime("%F %T"), error, flush=True)
            time.sleep(1)


if __name__ == "__main__":
    watch(Path(sys.argv[1]), sys.argv[2])
