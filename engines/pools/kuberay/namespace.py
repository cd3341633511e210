"""Calls to one namespace of a Kubernetes cluster, through the official client. Objects are plain JSON."""

import base64
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from reprise.artifacts.errors import EngineError, InputError, TransientError
from reprise.artifacts.faults import is_transient, retried, service_error
from reprise.artifacts.recipe.sections.pool import Kubernetes
from reprise.engines.pools.kuberay.manifest import GROUP, VERSION

_REQUEST_SECONDS = 20
_SERVICE_ACCOUNTS_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_SECRETS_KEY = "auth_token"
_RIGHTS = (
    (GROUP, "rayclusters", ("create", "get", "list", "patch", "delete")),
    ("", "pods", ("list",)),
    ("", "secrets", ("get",)),
    ("networking.k8s.io", "networkpolicies", ("create",)),
)
_KUEUE_GROUP, _KUEUE_VERSIONS = "kueue.x-k8s.io", ("v1beta2", "v1beta1")
_USUAL_ADVICE = "The namespace must exist and allow that, and the cluster needs KubeRay 1.5.1 or later."

Resource = dict[str, Any]


class Refused(EngineError):
    """The API server has replied with an error status that another try would not change."""

    status: int = 0


class Access(BaseModel):
    """How to reach a namespace, even after KUBECONFIG or the current context has changed. It holds no credentials."""

    model_config = ConfigDict(frozen=True)

    kubeconfig: str | None
    """None stands for the service account of the pod that this runs in."""
    context: str | None
    namespace: str

    @classmethod
    def of(cls, site: Kubernetes) -> "Access":
        named = site.kubeconfig or os.environ.get("KUBECONFIG")
        listed = [site.kubeconfig] if site.kubeconfig else (named or "~/.kube/config").split(os.pathsep)
        files = [Path(os.path.expanduser(each)).absolute() for each in listed]  # noqa: PTH111 (Path's can raise)
        if kubeconfig := os.pathsep.join(str(file) for file in files if file.is_file()):
            context = _context(kubeconfig, site.context)
            namespace = site.namespace or context["context"].get("namespace") or "default"
            return cls(kubeconfig=kubeconfig, context=context["name"], namespace=namespace)
        if named or site.context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise InputError(
                f"There is no kubeconfig at {' or '.join(map(str, files))}. Set `pool.kubernetes.kubeconfig` or "
                "KUBECONFIG, or run in a pod with a service account."
            )
        if not _SERVICE_ACCOUNTS_NAMESPACE.exists():
            raise InputError("This pod has no service account's token. Mount one, or set `pool.kubernetes.kubeconfig`.")
        return cls(kubeconfig=None, context=None, namespace=site.namespace or _SERVICE_ACCOUNTS_NAMESPACE.read_text())


def _context(kubeconfig: str, name: str | None) -> Resource:
    from kubernetes.config.kube_config import KubeConfigMerger  # the client takes seconds to import

    try:
        settings = KubeConfigMerger(kubeconfig).config.value
        contexts = {each["name"]: each for each in (getattr(node, "value", node) for node in settings["contexts"])}
    except Exception as error:  # a parser's message can quote a line with a credential
        raise InputError(f"{kubeconfig} is not a kubeconfig ({type(error).__name__}). Try it with kubectl.") from None
    name = name or settings.get("current-context")
    if name not in contexts:
        problem = f"has no context `{name}`" if name else "has no current context"
        raise InputError(f"{kubeconfig} {problem}. Set `pool.kubernetes.context` to one of: {', '.join(contexts)}.")
    return contexts[name]


class Namespace:
    def __init__(self, access: Access) -> None:
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            if access.kubeconfig:
                config.load_kube_config(access.kubeconfig, access.context, settings, persist_config=False)
            else:
                config.load_incluster_config(settings)
        except Exception as error:
            detail = error if isinstance(error, config.ConfigException) else type(error).__name__
            source = access.kubeconfig or "the service account"
            raise InputError(f"Kubernetes cannot be reached through {source}: {detail}") from None
        settings.retries = False
        connection = client.ApiClient(settings)
        self._core, self._custom = client.CoreV1Api(connection), client.CustomObjectsApi(connection)
        self._networking, self._rights = client.NetworkingV1Api(connection), client.AuthorizationV1Api(connection)
        self._server = settings.host
        self._clusters = (GROUP, VERSION, access.namespace, "rayclusters")
        self.name = access.namespace

    def require_access(self) -> None:
        with _as_bad_input():
            self._call("list RayClusters", self._custom.list_namespaced_custom_object, *self._clusters, limit=1)

    def missing_rights(self) -> list[str]:
        """Those of a run's that the role lacks, as `VERB RESOURCE`. Any user may ask this."""
        missing = []
        for group, resource, verbs in _RIGHTS:
            for verb in verbs:
                wanted = {"namespace": self.name, "group": group, "resource": resource, "verb": verb}
                review = {"spec": {"resourceAttributes": wanted}}
                with _as_bad_input():
                    reply = self._call("review access", self._rights.create_self_subject_access_review, review)
                missing += [] if reply["status"]["allowed"] else [f"{verb} {resource}"]
        return missing

    def create(self, manifest: Resource, *, is_dry: bool = False) -> Resource:
        create, options = self._custom.create_namespaced_custom_object, {"dry_run": "All"} if is_dry else {}
        with _as_bad_input():
            # The name is random, so only a request whose reply was lost can have taken it.
            with _ignoring(HTTPStatus.CONFLICT):
                purpose = "create a RayCluster"
                return self._call(purpose, create, *self._clusters, manifest, field_validation="Strict", **options)
            read = self._custom.get_namespaced_custom_object
            return self._call("read a RayCluster", read, *self._clusters, manifest["metadata"]["name"])

    def ensure_policy(self, manifest: Resource, *, is_dry: bool = False) -> None:
        create, options = self._networking.create_namespaced_network_policy, {"dry_run": "All"} if is_dry else {}
        advice = "Let the role `create` the `networkpolicies` of the group `networking.k8s.io`."
        with _as_bad_input(advice), _ignoring(HTTPStatus.CONFLICT):
            self._call("create a NetworkPolicy", create, self.name, manifest, field_validation="Strict", **options)

    def variables(self, secret: str) -> dict[str, str]:
        with _as_bad_input(
            "`pool.kubernetes.variables_from` must name Secrets that are there, and that the role may `get`."
        ):
            found = self._call(f"read the Secret `{secret}`", self._core.read_namespaced_secret, secret, self.name)
        return {name: os.fsdecode(base64.b64decode(value)) for name, value in found.get("data", {}).items()}

    def cluster(self, name: str) -> Resource | None:
        """None if it does not exist, or is being deleted."""
        found = self._find("read a RayCluster", self._custom.get_namespaced_custom_object, *self._clusters, name)
        return None if found is None or "deletionTimestamp" in found["metadata"] else found

    def clusters(self, labels: Mapping[str, str]) -> list[Resource]:
        listing = self._custom.list_namespaced_custom_object
        found = self._find("list RayClusters", listing, *self._clusters, label_selector=_selector(labels))
        return [each for each in (found or {}).get("items", []) if "deletionTimestamp" not in each["metadata"]]

    def label(self, name: str, labels: Mapping[str, str]) -> None:
        patch = self._custom.patch_namespaced_custom_object
        self._call("label a RayCluster", patch, *self._clusters, name, {"metadata": {"labels": labels}})

    def delete(self, name: str, version: str | None = None) -> bool:
        """Returns whether it was deleted. With a resource version, it is deleted only if it has not changed since."""
        options = {"propagationPolicy": "Background", "preconditions": {"resourceVersion": version}}
        delete = self._custom.delete_namespaced_custom_object
        with _ignoring(HTTPStatus.CONFLICT):
            return self._find("delete a RayCluster", delete, *self._clusters, name, body=options) is not None
        return False

    def pods(self, labels: Mapping[str, str]) -> list[Resource]:
        found = self._call("list pods", self._core.list_namespaced_pod, self.name, label_selector=_selector(labels))
        return sorted(found["items"], key=lambda pod: pod["metadata"]["name"])

    def workloads(self, owner_uid: str) -> list[Resource]:
        """Kueue's records of an object in its queue."""
        listing, selector = self._custom.list_namespaced_custom_object, f"{_KUEUE_GROUP}/job-uid={owner_uid}"
        for version in _KUEUE_VERSIONS:
            place = _KUEUE_GROUP, version, self.name, "workloads"
            if found := self._find("list Workloads", listing, *place, label_selector=selector):
                return found["items"]
        return []

    def warnings(self) -> list[Resource]:
        listing = self._core.list_namespaced_event
        return self._call("list events", listing, self.name, field_selector="type=Warning")["items"]

    def token(self, cluster: str) -> str | None:
        secret = self._find("read Ray's token", self._core.read_namespaced_secret, cluster, self.name)
        return base64.b64decode(secret["data"][_SECRETS_KEY]).decode() if secret else None

    def _find(self, purpose: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Resource | None:
        with _ignoring(HTTPStatus.NOT_FOUND):
            return self._call(purpose, method, *arguments, **options)
        return None

    def _call(self, purpose: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Resource:
        return retried(lambda: self._send(purpose, method, *arguments, **options))

    def _send(self, purpose: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Resource:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        unreachable = f"Kubernetes at {self._server} does not answer"
        try:
            return json.loads(
                method(*arguments, **options, _preload_content=False, _request_timeout=_REQUEST_SECONDS).data
            )
        except (HTTPError, OSError) as error:
            raise service_error(f"{unreachable}: {error}", error, lasting=EngineError) from None
        except json.JSONDecodeError:
            raise EngineError(f"What answers at {self._server} is not Kubernetes.") from None
        except ApiException as error:
            if not error.status:  # as for a certificate that does not verify
                raise EngineError(f"{unreachable}: {' '.join(str(error.reason).split())}") from None
            problem = f"Kubernetes refused to {purpose} in namespace `{self.name}`: {_message(error)}."
            if is_transient(error.status):
                raise TransientError(problem) from None
            refusal = Refused(problem)
            refusal.status = error.status
            raise refusal from None


@contextmanager
def _ignoring(status: HTTPStatus) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status != status:
            raise


@contextmanager
def _as_bad_input(advice: str = _USUAL_ADVICE) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise InputError(f"{error} {advice}") from None


def _selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def _message(error: Any) -> str:
    try:
        return json.loads(error.body)["message"].rstrip(".")
    except (ValueError, KeyError, TypeError):
        return f"HTTP {error.status} {error.reason}"
