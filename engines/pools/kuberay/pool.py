"""A RayCluster that is created for one run, and deleted when the run ends."""

import os
import secrets
import sys
from http import HTTPStatus
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.redaction import declare_secret, hide_values
from reprise.artifacts.store.runs import Run
from reprise.engines.pools.kuberay import expiry
from reprise.engines.pools.kuberay.expiry import RECORD, Rental
from reprise.engines.pools.kuberay.manifest import RUN_LABEL, expiring_in, network_policy, owned_by, ray_cluster
from reprise.engines.pools.kuberay.namespace import Access, ClusterView, Namespace, Refused
from reprise.engines.pools.remote import Logger, RemotePool
from reprise.engines.system.processes import ProcessId, end_processes, spawn

_NOT_ALLOWED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def release_kuberay(folder: Path) -> bool:
    """Deletes the cluster that the folder records. Tells whether it was there."""
    if not (folder / RECORD).exists():
        return False
    rental = Rental.read(folder / RECORD)
    was_there = Namespace(rental.access).delete(rental.name)
    forget_kuberay(folder)
    return was_there


def forget_kuberay(folder: Path) -> None:
    _end_watcher(Rental.read(folder / RECORD))
    (folder / RECORD).unlink()


def _end_watcher(rental: Rental) -> None:
    if rental.watcher and (process := rental.watcher.find()):
        end_processes([process], patience=2)


class KubeRayPool(RemotePool):
    def __init__(self, run: Run, workspace: Path, environment: Environment, logger: Logger) -> None:
        super().__init__(run, environment.python, logger)
        self._recipe = run.record.recipe
        self._workspace = workspace
        self._image = environment.image
        self._record = self._folder / RECORD

    def _take(self) -> None:
        access = Access.of(self._settings.kubernetes)
        self._namespace = Namespace(access)
        rental = Rental(
            access=access,
            name=f"reprise-{self._run}-{secrets.token_hex(2)}",  # an earlier attempt's pods may still be ending
            shape=digest_of(self._manifest("", {})),
            grace_seconds=self._settings.kubernetes.grace_seconds,
        )
        if survivor := self._survivor(rental):
            self._hide_secrets()
            rental.name = survivor
            self._logger.log_info(f"taking over the RayCluster {survivor}")
        else:
            self._create(rental)
        self._name = rental.name
        command = [sys.executable, "-m", expiry.__name__, str(self._folder), rental.name]
        rental.watcher = ProcessId.of(spawn(command, self._folder / "expiry.log", os.environ).pid)
        rental.write(self._record)

    def _manifest(self, name: str, labels: dict[str, str]) -> dict[str, Any]:
        if self._image is None:
            raise InputError("A `kuberay` pool needs an image in a registry. Name one in the `image` section.")
        return ray_cluster(self._recipe, self._workspace, name, self._image, labels)

    def _survivor(self, wanted: Rental) -> str | None:
        if self._record.exists():
            earlier = Rental.read(self._record)
            if (earlier.access, earlier.shape) == (wanted.access, wanted.shape) and self._renewed(earlier.name):
                _end_watcher(earlier)
                return earlier.name
            try:
                release_kuberay(self._folder)
            except (EngineError, InputError) as error:
                if earlier.access == wanted.access:
                    raise
                self._logger.log_warning(f"the run's earlier RayCluster {earlier.name} may still be there. {error}")
        return None

    def _renewed(self, name: str) -> bool:
        if (cluster := self._namespace.cluster(name)) is None:
            return False
        self._namespace.ensure_policy(network_policy(cluster))  # the flow may have died between the two
        self._namespace.label(name, expiring_in(self._settings.kubernetes.grace_seconds))
        return True

    def _create(self, rental: Rental) -> None:
        labels = owned_by(self._workspace) | {RUN_LABEL: self._run} | expiring_in(rental.grace_seconds)
        self._namespace.require_access()  # else a record would stay that nothing can clear
        self._hide_secrets()
        manifest = self._manifest(rental.name, labels)
        self._namespace.ensure_policy(network_policy(manifest), is_dry=True)
        rental.write(self._record)
        try:
            cluster = self._namespace.create(manifest)
        except InputError:
            self._record.unlink()
            raise
        self._namespace.ensure_policy(network_policy(cluster))
        self._logger.log_info(f"created the RayCluster {rental.name} in namespace {self._namespace.name}")

    def _hide_secrets(self) -> None:
        """Jobs are told the names, and this process hides the values in what it relays."""
        for secret in self._settings.kubernetes.variables_from:
            variables = self._namespace.variables(secret)
            hide_values(variables.values())
            for name in variables:
                declare_secret(name)

    def _awaited(self) -> str | None:
        try:
            cluster = self._namespace.cluster(self._name)
            if cluster is not None:
                view = ClusterView(self._namespace, cluster)
                shortage = self._shortage(view)
                return shortage and " ".join([*view.obstacles(), shortage])
        except EngineError as error:
            if isinstance(error, Refused) and error.status in _NOT_ALLOWED:
                raise
            return str(error)  # the server may be back before the deadline
        raise EngineError(f"Somebody has deleted the RayCluster {self._name}.")

    def _shortage(self, view: ClusterView) -> str | None:
        if (api := view.jobs_api(self._run)) is None:
            return self._demand.shortage([])
        try:
            self._api = api
            return self._demand.shortage(api.live_nodes())
        except EngineError as error:
            return f"{error}. From outside the pods' network, set `pool.kubernetes.service_type` to `NodePort`."

    def _release(self) -> None:
        release_kuberay(self._folder)
