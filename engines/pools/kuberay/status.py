"""The status of a RayCluster in Kubernetes: where its Jobs API is, and why its pods are not running."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from reprise.engines.pools.jobs_api import JobsApi
from reprise.engines.pools.kuberay.manifest import CLUSTER_LABEL, JOBS_PORT_NAME, NODE_TYPE_LABEL
from reprise.engines.pools.kuberay.namespace import Namespace, Refused, Resource

_MOST_PODS_NAMED = 3


class ClusterStatus:
    def __init__(self, namespace: Namespace, cluster: Resource) -> None:
        self._namespace = namespace
        self._cluster = cluster
        self._name = cluster["metadata"]["name"]
        self.pods = namespace.pods({CLUSTER_LABEL: self._name})
        heads = [pod for pod in self.pods if pod["metadata"]["labels"].get(NODE_TYPE_LABEL) == "head"]
        self._head = next((pod["status"] for pod in heads if _is_running(pod)), None)

    @property
    def has_running_head(self) -> bool:
        return self._head is not None

    @property
    def running_pods(self) -> dict[str, str]:
        """Their names, by uid."""
        return {pod["metadata"]["uid"]: pod["metadata"]["name"] for pod in self.pods if _is_running(pod)}

    def taken_from(self, earlier: Mapping[str, str]) -> str | None:
        """Names a pod of an earlier `running_pods` that Kubernetes has taken away. One that crashed does not count."""
        now = {pod["metadata"]["uid"]: pod for pod in self.pods}
        for uid, name in earlier.items():
            if uid not in now or _is_leaving(now[uid]):
                conditions = now[uid]["status"].get("conditions", []) if uid in now else []
                causes = [each.get("message") or each.get("reason") for each in conditions if _is_disruption(each)]
                return f"Pod {name} was taken away{f': {causes[0]}'.rstrip('.') if causes else ''}."
        return None

    def jobs_api(self, run: str | None = None) -> JobsApi | None:
        """None until the head runs. It uses an IP address, since the service's name resolves only inside Kubernetes."""
        # The operator gives the node port here, if the service has one.
        port = self._cluster.get("status", {}).get("endpoints", {}).get(JOBS_PORT_NAME)
        through_host = self._cluster["spec"]["headGroupSpec"].get("serviceType") == "NodePort"
        host = (self._head or {}).get("hostIP" if through_host else "podIP")
        if not (host and port and (token := self._namespace.token(self._name))):
            return None
        return JobsApi(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", token, run=run)

    def problems(self) -> list[str]:
        """Why pods are not running, in sentences. Pods with the same problem share one."""
        warnings = self._latest_warnings()
        by_problem: dict[str, list[str]] = {}
        for pod in self.pods:
            if not _is_running(pod):
                problem = ": ".join(_pod_problems(pod, warnings.get(pod["metadata"]["uid"])))
                by_problem.setdefault(" ".join(problem.split()).rstrip("."), []).append(pod["metadata"]["name"])
        sentences = [f"{_listed(names)} {problem}." for problem, names in by_problem.items()]
        if warning := warnings.get(self._cluster["metadata"]["uid"]):
            sentences.append(f"KubeRay reports: {warning.rstrip('.')}.")
        elif not self.pods:
            sentences.append(f"KubeRay has made no pods. Its operator must watch namespace `{self._namespace.name}`.")
        return sentences

    def _latest_warnings(self) -> dict[str, str]:
        """The latest warning event of each object, by its uid. A failed mount or an exceeded quota shows only there."""
        events = []
        with suppress(Refused):  # the role may not list events, and the pods' status still helps
            events = self._namespace.warnings()
        events.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
        return {event["involvedObject"].get("uid", ""): event.get("message", "") for event in events}


def _containers(pod: Resource) -> list[Resource]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _is_disruption(condition: Resource) -> bool:
    return (condition["type"], condition["status"]) == ("DisruptionTarget", "True")


def _is_leaving(pod: Resource) -> bool:
    return "deletionTimestamp" in pod["metadata"] or any(map(_is_disruption, pod["status"].get("conditions", [])))


def _is_running(pod: Resource) -> bool:
    """A pod whose container keeps crashing is `Running` too."""
    states = [each["state"] for each in pod["status"].get("containerStatuses", [])]
    is_up = pod["status"].get("phase") == "Running" and all("running" in state for state in states)
    return is_up and not _is_leaving(pod)


def _pod_problems(pod: Resource, warning: str | None) -> Iterator[str]:
    status = pod["status"]
    phase = "restarting" if status.get("phase") == "Running" else status.get("phase", "pending").lower()
    yield "ending" if _is_leaving(pod) else phase
    reports = [status]
    reports += [
        each for each in status.get("conditions", []) if each["type"] == "PodScheduled" and each["status"] != "True"
    ]
    for container in _containers(pod):
        ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated") or {}
        reports.append(container["state"].get("waiting", {}))
        if code := ended.get("exitCode"):
            reports.append({"reason": f"{container['name']} exited with {code}", "message": ended.get("reason")})
    reasons = list(dict.fromkeys(each[key] for each in reports for key in ("reason", "message") if each.get(key)))
    yield from reasons
    if warning and warning not in reasons:
        yield warning


def _listed(names: list[str]) -> str:
    if len(names) == 1:
        return f"Pod {names[0]} is"
    more = len(names) - _MOST_PODS_NAMED
    return f"Pods {', '.join(names[:_MOST_PODS_NAMED])}{f' and {more} more' if more > 0 else ''} are"
