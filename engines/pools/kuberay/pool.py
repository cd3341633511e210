"""The `kuberay` pool: a RayCluster that is created on Kubernetes for one run, and deleted when the run ends."""

import os
import secrets
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Kubernetes, Pool
from reprise.artifacts.redaction import declare_secret, hide_values
from reprise.engines.accelerators import accelerator_names
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.images.container import ensure_image
from reprise.engines.images.containerfile import PYTHON, image_platform
from reprise.engines.images.registry import pinned_reference
from reprise.engines.images.spec import spec_of
from reprise.engines.pools.base import BUILD_KEYS, PoolGc, require_only
from reprise.engines.pools.kuberay import expiry
from reprise.engines.pools.kuberay.expiry import RECORD, ClusterRecord
from reprise.engines.pools.kuberay.manifest import (
    RUN_LABEL,
    expiring_in,
    is_queued,
    network_policy,
    owned_by,
    ray_cluster,
    shared_mounts,
)
from reprise.engines.pools.kuberay.namespace import Access, Namespace, Refused, Resource
from reprise.engines.pools.kuberay.queues import kueue_wait, require_gang, scheduler_wait
from reprise.engines.pools.kuberay.status import ClusterStatus
from reprise.engines.pools.remote import RemotePool, Wait
from reprise.engines.system.processes import ProcessId, spawn

_NOT_ALLOWED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_IMAGE_KEYS = (*BUILD_KEYS, "system_packages", "base", "platform", "tool", "repository", "insecure_registry")


class KubeRayPool(RemotePool):
    kind = "kuberay"
    own_keys = ("kubernetes",)

    @classmethod
    def require_settings(cls, pool: Pool, accelerator: Accelerator) -> None:
        site, known = pool.kubernetes, accelerator_names()
        for key in ("device_resource", "driver_mounts"):
            if unknown := [name for name in getattr(site, key) if name not in known]:
                raise InputError(
                    f"`pool.kubernetes.{key}` is keyed by accelerator, and there is no `{unknown[0]}`. "
                    f"Use one of: {', '.join(known)}."
                )
        drivers = site.driver_mounts.get(accelerator.name, accelerator.driver_mounts)
        path, count = Counter(["/dev/shm", *drivers, *(mount.path for mount in site.mounts)]).most_common(1)[0]
        if count > 1:
            raise InputError(f"The pods would mount {path} twice. Remove it from `pool.kubernetes.mounts`.")
        devices = site.device_resource.get(accelerator.name, accelerator.kubernetes_resource)
        if counted := sorted(site.more_resources.keys() & {"cpu", "memory", devices or ""}):
            raise InputError(f"`pool.kubernetes.more_resources` has {counted[0]}, which other keys decide. Remove it.")
        if drivers and is_queued(site) and not site.node_selector:
            raise InputError(
                "In a queue, the head pod cannot be tied to a worker's host, and it needs the devices' driver. "
                "Set `pool.kubernetes.node_selector` to a label of the hosts that have devices."
            )

    @classmethod
    def require_credentials(cls, pool: Pool) -> None:
        Access.of(pool.kubernetes)

    @classmethod
    def require_access(cls, recipe: Recipe, workspace: Path) -> None:
        site = recipe.pool.kubernetes
        # A site's policy may admit only images from its own registry, and only by digest.
        image = f"{(recipe.image.prebuilt or recipe.image.repository or 'image').partition('@')[0]}@sha256:{'0' * 64}"
        manifest = ray_cluster(recipe, workspace, f"reprise-trial-{secrets.token_hex(4)}", image, {})
        namespace = Namespace(Access.of(site))
        if missing := namespace.missing_rights():
            raise InputError(f"In namespace `{namespace.name}`, the role may not: {', '.join(missing)}. Grant that.")
        namespace.create(manifest, is_dry=True)
        for secret in site.variables_from:
            namespace.variables(secret)

    @classmethod
    def require_storage(cls, pool: Pool, workspace: Path, model: str | None) -> None:
        super().require_storage(pool, workspace, model)
        holders = [each for each in shared_mounts(pool.kubernetes, workspace) if workspace.is_relative_to(each.path)]
        if (nearest := max(holders, key=lambda mount: len(mount.path))).read_only:
            raise InputError(f"The workspace {workspace} is in {nearest.path}. That mount cannot be `read_only`.")
        if model:
            require_mounted(pool.kubernetes, workspace, locate_model(model, config_only=True))

    @classmethod
    def require_image(cls, image: Image) -> None:
        if image.prebuilt:
            require_only(image, ["prebuilt", "python", "insecure_registry"], "`image.prebuilt` is used as it is")
        elif image.repository:
            require_only(image, _IMAGE_KEYS, f"the image's interpreter is {PYTHON}")
            image_platform(image)
        else:
            raise InputError(
                "A `kuberay` pool starts containers. Set `image.repository` to where their image is to be pushed, "
                "or `image.prebuilt` to one that is there."
            )

    @classmethod
    def environment(cls, recipe: Recipe, images: Path, log: Path, log_info: Callable[[str], None]) -> Environment:
        image = recipe.image
        if not image.prebuilt:
            return ensure_image(spec_of(recipe), images, log, log_info, image)
        pinned, python = pinned_reference(image.prebuilt, image.insecure_registry), Path(image.python or PYTHON)
        return Environment(digest=digest_of(pinned)[:16], python=python, built=False, image=pinned)

    @classmethod
    def release(cls, folder: Path) -> bool:
        if not (folder / RECORD).exists():
            return False
        record = ClusterRecord.read(folder / RECORD)
        was_there = Namespace(record.access).delete(record.name)
        record.stop_watcher()
        (folder / RECORD).unlink()
        return was_there

    @classmethod
    def collect_garbage(cls, gc: PoolGc, named: Pool | None) -> None:
        places = [Access.of(named.kubernetes)] if named else []
        for run in gc.runs:
            try:
                if (file := run.cluster_folder / RECORD).exists():
                    places.append(ClusterRecord.read(file).access)
            except RepriseError as error:
                gc.problems.append(f"Run {run.id}: {error}")
        for access in dict.fromkeys(places):
            try:
                expiry.collect_namespace(gc, access)
            except RepriseError as error:
                gc.problems.append(str(error))

    @property
    def _record_file(self) -> Path:
        return self._folder / RECORD

    def _acquire(self) -> None:
        access = Access.of(self._settings.kubernetes)
        self._namespace = Namespace(access)
        record = ClusterRecord(
            access=access,
            name=f"reprise-{self._run}-{secrets.token_hex(2)}",  # an earlier attempt's pods may still be ending
            shape=digest_of(self._manifest("", {})),
            grace_seconds=self._settings.kubernetes.grace_seconds,
        )
        if reusable := self._reusable_cluster(record):
            self._hide_secrets()
            record.name = reusable
            self._logger.log_info(f"taking over the RayCluster {reusable}")
        else:
            self._create(record)
        self._name = record.name
        command = [sys.executable, "-m", expiry.__name__, str(self._folder), record.name]
        record.watcher = ProcessId.of(spawn(command, self._folder / "expiry.log", os.environ).pid)
        record.write(self._record_file)

    def _manifest(self, name: str, labels: dict[str, str]) -> dict[str, Any]:
        if self._image is None:
            raise InputError("A `kuberay` pool needs an image in a registry. Name one in the `image` section.")
        return ray_cluster(self._recipe, self._workspace, name, self._image, labels)

    def _reusable_cluster(self, wanted: ClusterRecord) -> str | None:
        """The name of the cluster that a crashed flow has left, if this run can use it. Any other is deleted."""
        if self._record_file.exists():
            earlier = ClusterRecord.read(self._record_file)
            if (earlier.access, earlier.shape) == (wanted.access, wanted.shape) and self._renewed(earlier.name):
                earlier.stop_watcher()
                return earlier.name
            try:
                self.release(self._folder)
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

    def _create(self, record: ClusterRecord) -> None:
        labels = owned_by(self._workspace) | {RUN_LABEL: self._run} | expiring_in(record.grace_seconds)
        self._namespace.require_access()  # else a record would stay that nothing can clear
        self._hide_secrets()
        manifest = self._manifest(record.name, labels)
        self._namespace.ensure_policy(network_policy(manifest), is_dry=True)
        record.write(self._record_file)
        try:
            cluster = self._namespace.create(manifest)
        except InputError:
            self._record_file.unlink()
            raise
        self._namespace.ensure_policy(network_policy(cluster))
        self._logger.log_info(f"created the RayCluster {record.name} in namespace {self._namespace.name}")

    def _hide_secrets(self) -> None:
        """Keeps the values of `variables_from` out of logs: jobs get the names to hide, and this process the values."""
        for secret in self._settings.kubernetes.variables_from:
            variables = self._namespace.variables(secret)
            hide_values(variables.values())
            for name in variables:
                declare_secret(name)

    def preemption(self) -> str | None:
        with suppress(EngineError):  # the failure that led here is then the one to show
            if cluster := self._namespace.cluster(self._name):
                if cluster["spec"].get("suspend"):
                    return "The RayCluster was suspended."
                return ClusterStatus(self._namespace, cluster).taken_from(self._pods)
        return None

    def _waiting_for(self) -> Wait | None:
        try:
            if cluster := self._namespace.cluster(self._name):
                return self._wait_of(cluster)
        except EngineError as error:
            if isinstance(error, Refused) and error.status in _NOT_ALLOWED:
                raise
            return Wait(str(error))  # the server may be back before the deadline
        raise EngineError(f"Somebody has deleted the RayCluster {self._name}.")

    def _wait_of(self, cluster: Resource) -> Wait | None:
        if wait := kueue_wait(self._namespace, cluster):
            return wait
        status = ClusterStatus(self._namespace, cluster)
        require_gang(status, self._settings.kubernetes.scheduler_name)
        if wait := scheduler_wait(status):
            return wait
        self._pods = status.running_pods
        # Ray goes on listing a node for a while after its pod has gone.
        too_few = "Not all pods are running." if len(self._pods) <= self._demand.nodes else None
        shortage = self._shortage(status) or too_few
        return Wait(" ".join([*status.problems(), shortage])) if shortage else None

    def _shortage(self, status: ClusterStatus) -> str | None:
        if (api := status.jobs_api(self._run)) is None:
            return self._demand.shortage([])
        try:
            self._api = api
            return self._demand.shortage(api.live_nodes())
        except EngineError as error:
            return f"{error} From outside the pods' network, set `pool.kubernetes.service_type` to `NodePort`."


def require_mounted(site: Kubernetes, workspace: Path, model: Path) -> None:
    """Raises InputError unless the model's folder is on storage that the pods mount."""
    mounts = shared_mounts(site, workspace)
    # A link to the model is of no use to a pod without its target. A mount may itself be behind a link.
    linked = any(model.is_relative_to(mount.path) for mount in mounts)
    if not linked or not any(model.resolve().is_relative_to(Path(mount.path).resolve()) for mount in mounts):
        raise InputError(
            f"The pods would not see the model at {model.resolve() if linked else model}. Add its storage to "
            "`pool.kubernetes.mounts`, or move it into the workspace (for a model on the hub, set HF_HOME)."
        )
