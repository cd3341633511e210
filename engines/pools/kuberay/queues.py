"""Whether a RayCluster is waiting for its turn in a queue of Kueue or of a batch scheduler such as Volcano."""

from contextlib import suppress

from reprise.artifacts.errors import InputError
from reprise.engines.pools.kuberay.manifest import DEFAULT_SCHEDULER, KUEUE_LABEL, VOLCANO
from reprise.engines.pools.kuberay.namespace import Namespace, Refused, Resource
from reprise.engines.pools.kuberay.status import ClusterStatus
from reprise.engines.pools.remote import Wait

_VOLCANO_GROUP = "scheduling.k8s.io/group-name"
# Kueue's reasons for which no amount of waiting helps.
_HOPELESS = ("Misconfigured", "ExceedsMaxQuota", "NoMatchingFlavor")


def kueue_wait(namespace: Namespace, cluster: Resource) -> Wait | None:
    """Kueue holds a RayCluster back, and preempts it, by suspending it."""
    if not cluster["spec"].get("suspend"):
        return None
    if not (queue := cluster["metadata"].get("labels", {}).get(KUEUE_LABEL)):
        return Wait("The RayCluster is suspended.", is_queued=True)
    conditions: list[Resource] = []
    with suppress(Refused):  # the role need not have this right
        for workload in namespace.workloads(cluster["metadata"]["uid"]):
            if workload.get("spec", {}).get("active") is False:
                return Wait(f"Kueue has deactivated the pool's workload {workload['metadata']['name']}.")
            conditions += workload.get("status", {}).get("conditions", [])
    held = next((each for each in conditions if (each["type"], each["status"]) == ("QuotaReserved", "False")), {})
    reason = f": {held['message'].rstrip('.')}" if held.get("message") else ""
    is_hopeless = held.get("reason") in _HOPELESS or "doesn't exist" in reason
    return Wait(f"Kueue holds the pool in `{queue}`{reason}.", is_queued=not is_hopeless)


def scheduler_wait(status: ClusterStatus) -> Wait | None:
    """A batch scheduler leaves the pods pending, and says why in each. One that does not exist says nothing."""
    unplaced = [pod for pod in status.pods if not pod["spec"].get("nodeName")]
    for pod in unplaced:
        if pod["spec"].get("schedulingGates"):
            return Wait(" ".join(status.problems()), is_queued=True)
        if (scheduler := pod["spec"].get("schedulerName", DEFAULT_SCHEDULER)) != DEFAULT_SCHEDULER:
            if any(each["type"] == "PodScheduled" for each in pod["status"].get("conditions", [])):
                return Wait(f"The scheduler `{scheduler}` holds the pool. {' '.join(status.problems())}", True)
            return Wait(f"No scheduler named `{scheduler}` has looked at the pods (`pool.kubernetes.scheduler_name`).")
    return None


def require_gang(status: ClusterStatus, scheduler_name: str | None) -> None:
    """Raises InputError if the operator and the recipe disagree on Volcano, since the pods might wait for ever."""
    for pod in status.pods:
        group = pod["metadata"].get("annotations", {}).get(_VOLCANO_GROUP, "")
        if pod["spec"].get("schedulerName") != VOLCANO:
            continue
        affinity = pod["spec"].get("affinity", {}).get("podAffinity", {})
        if scheduler_name != VOLCANO and "requiredDuringSchedulingIgnoredDuringExecution" in affinity:
            raise InputError(f"KubeRay gives its pods to Volcano here. Set `pool.kubernetes.scheduler_name={VOLCANO}`.")
        # Volcano itself makes a group for a pod without one, which lets the pods start one by one.
        if not group or group.startswith("podgroup-"):
            raise InputError(
                "Volcano would not admit the pods as a gang, since KubeRay has made no PodGroup for them. "
                f"Start its operator with --batch-scheduler={VOLCANO}."
            )
