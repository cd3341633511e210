"""Against a real Kubernetes control plane, with a stand-in for the operator that starts a real Ray."""

import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import yaml

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.redaction import DECLARED_NAMES, declared_names, without_secrets
from reprise.engines.pools.base import Logger
from reprise.engines.pools.kuberay.expiry import RECORD, ClusterRecord, delete_unchanged
from reprise.engines.pools.kuberay.namespace import Access, Namespace
from reprise.engines.pools.kuberay.pool import KubeRayPool
from reprise.engines.pools.remote import Wait
from reprise.engines.system.processes import end_processes
from reprise.flows.cli import _execute
from tests.company import FAULTS
from tests.engine_pytest import engine_python
from tests.engines.pools.control_plane import clusters_of, control_plane, manual, policies_of
from tests.engines.pools.sites import AWKWARD, UNTIL_TOLD, new_run, report_of
from tests.engines.pools.stand_in import NODES_PYTHON_PATH, UNKNOWN_IMAGE, operating, pods_of
from tests.watching import eventually, with_command

pytestmark = pytest.mark.integration

IMAGE = "registry.invalid/engines@sha256:" + "1" * 64
EVERY_SETTING = {
    "service_type": "NodePort",
    "mounts": [{"path": f"/models/{AWKWARD}", "read_only": "true"}, {"path": "/data", "claim": "123"}],
    "device_resource": {"npu": "huawei.com/ascend-1980"},
    "driver_mounts": {"npu": ["/usr/local/sbin/npu-smi"]},
    "more_resources": {"rdma/hca": "1"},
    "node_selector": {"rack": "1e5", "spot": "n"},
    "tolerations": ["example.com/training"],
    "host_network": "true",
    "pull_secrets": ["registry"],
    "variables_from": ["judge"],
    "user": "1000:1000",
    "limits": "true",
    "labels": {"kueue.x-k8s.io/queue-name": "team", "cost-centre": "0042"},
    "annotations": {"example.com/note": AWKWARD},
    "service_account": "training",
    "scheduler_name": "volcano",
    "priority_class": "low",
    "runtime_class": "devices",
    "patch": "- {op: add, path: /spec/workerGroupSpecs/0/template/spec/terminationGracePeriodSeconds, value: 90}",
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.add_node("plain", {"cpu": "999", "memory": "9Ti"})
        plane.add_node("ascend", {"huawei.com/Ascend910": "16"})
        plane.post("/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "low"}, "value": 7})
        plane.post("/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "devices"}, "handler": "runc"})
        yield plane


@pytest.fixture
def site(plane, workspace, tmp_path, monkeypatch):
    namespace, logged = plane.new_namespace(), []
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig("reprise", namespace)))

    def pool(*overrides, image=IMAGE):
        run = new_run(workspace, "abc123", "pool.kind=kuberay", "pool.accelerator=npu", *overrides)
        environment = Environment(digest="image", python=engine_python(), built=False, image=image)
        return KubeRayPool(run, workspace, environment, Logger(logged.append, pytest.fail))

    with ExitStack() as running:
        yield SimpleNamespace(
            namespace=namespace,
            logged=logged,
            pool=pool,
            record=workspace / "runs/abc123/pool/cluster" / RECORD,
            clusters=lambda: plane.clusters(namespace),
            start_operator=lambda: running.enter_context(operating(plane, namespace, tmp_path / "operator")),
        )
    watchers = with_command("kuberay.expiry")
    end_processes(watchers, patience=0)
    assert not watchers


def rendered(*overrides):
    """The RayCluster's text, and the NetworkPolicy's."""
    return _execute(["pool", "render", "demo", *overrides]).data["text"].split("\n---\n")


def collect(*words):
    return _execute(["gc", *words])


def expiry_of(cluster):
    return int(cluster["metadata"]["labels"]["reprise/expires"])


def fails_to_fill(pool, site, awaited):
    """The deadline passes once the pool has seen what is awaited, however slow the machine is."""
    ask = pool._waiting_for
    pool._waiting_for = lambda: eventually(lambda: awaited in (wait := ask()).reason and wait, seconds=30)
    with pytest.raises(EngineError, match="did not fill in 1 s") as failure, pool.running():
        pass
    assert (site.clusters(), site.record.exists()) == ({}, False)
    return str(failure.value)


@pytest.mark.parametrize("settings", [{}, EVERY_SETTING], ids=["defaults", "every setting"])
@pytest.mark.parametrize("accelerator", ["cpu", "cuda", "npu"])
def test_the_server_accepts_the_rendered_text_and_its_pods(plane, site, workspace, accelerator, settings):
    text, policy = rendered(
        f"pool.accelerator={accelerator}", "pool.device_type=y", f"pool.kubernetes={json.dumps(settings)}"
    )
    parameters, headers = {"fieldValidation": "Strict", "dryRun": "All"}, {"Content-Type": "application/yaml"}
    response = plane.http.post(clusters_of(site.namespace), content=text, params=parameters, headers=headers)
    assert response.is_success, response.text
    assert response.json()["spec"]["workerGroupSpecs"][0]["labels"] == {"ray.io/accelerator-type": "y"}
    accepted = plane.http.post(policies_of(site.namespace), content=policy, params=parameters, headers=headers)
    assert accepted.is_success, accepted.text
    for pod, _ in pods_of(response.json()):
        made = plane.post(f"/api/v1/namespaces/{site.namespace}/pods", pod, dryRun="All")
        assert str(workspace) in [mount["mountPath"] for mount in made["spec"]["containers"][0]["volumeMounts"]]
        if settings:
            labels, spec = made["metadata"]["labels"], made["spec"]
            assert (labels["cost-centre"], made["metadata"]["annotations"]) == ("0042", settings["annotations"])
            assert "kueue.x-k8s.io/queue-name" in response.json()["metadata"]["labels"].keys() - labels.keys()
            named = [spec[key] for key in ("serviceAccountName", "schedulerName", "priority", "runtimeClassName")]
            assert named == ["training", "volcano", 7, "devices"]
            assert spec["terminationGracePeriodSeconds"] == (90 if labels["ray.io/node-type"] == "worker" else 30)
            assert "required" not in json.dumps(spec.get("affinity"))


@pytest.mark.slow
def test_a_job_outlives_its_flow_and_gc_and_is_taken_over_and_the_pool_ends_with_the_run(plane, site, workspace):
    site.start_operator()
    settings = "pool.device_type=Ascend910B4", "pool.kubernetes.grace_seconds=2", "pool.timeout_seconds=120"
    crashing = site.pool(*settings)
    with crashing.lease.held():  # and then nothing releases the pool, as after kill -9
        crashing._acquire()
        crashing._wait_until_full()
        crashing.submit("training", ["-c", UNTIL_TOLD, "never"], workspace, workspace / "log")
    ((name, cluster),) = site.clusters().items()
    assert {pod["spec"]["nodeName"] for pod in plane.items(f"/api/v1/namespaces/{site.namespace}/pods")} == {"ascend"}
    eventually(lambda: expiry_of(site.clusters()[name]) > expiry_of(cluster) + 1)

    end_processes([ClusterRecord.read(site.record).watcher.find()], patience=0)
    eventually(lambda: expiry_of(site.clusters()[name]) < time.time())
    assert [each["reason"] for each in collect().data["kept"]] == ["its flow or a job is alive"]

    pool = site.pool(*settings)
    with pool.running() as api:
        assert (list(site.clusters()), api.live_jobs()) == ([name], ["training"])
        report = report_of(pool, api, workspace, {"resources": {"NPU": pool.devices}})
    assert (site.clusters(), site.record.exists()) == ({}, False)

    driver, actor = report["driver"], report["actor"]
    assert actor["labels"]["ray.io/accelerator-type"] == "Ascend910B4"
    assert actor["labels"]["ray.io/node-id"] != driver["labels"]["ray.io/node-id"]
    assert actor["variables"]["ASCEND_RT_VISIBLE_DEVICES"].count(",") == pool.devices - 1
    assert actor["variables"]["PYTHONPATH"] == f"{workspace}/code:{NODES_PYTHON_PATH}"
    assert actor["variables"]["HCCL_CONNECT_TIMEOUT"] == "120"


@contextmanager
def taken(pool):
    """Without waiting for it to fill."""
    with pool.lease.held():
        try:
            pool._acquire()
            yield
        finally:
            pool.release(pool._folder)


def test_only_a_pools_own_pods_may_reach_more_than_its_jobs_api(plane, site):
    def selected(selector):
        labels = ",".join(f"{name}={value}" for name, value in selector["matchLabels"].items())
        return {each["metadata"]["name"] for each in plane.items(f"{pods}?labelSelector={labels}")}

    pods = f"/api/v1/namespaces/{site.namespace}/pods"
    with taken(site.pool("pool.kubernetes.node_selector={nowhere: at-all}")):
        ((name, cluster),), (policy,) = site.clusters().items(), plane.items(policies_of(site.namespace))
        own = {plane.post(pods, pod)["metadata"]["name"] for pod, _ in pods_of(cluster)}
        plane.post(pods, pods_of(cluster | {"metadata": {"name": "another-runs"}})[0][0])

        among_pods, from_anywhere = policy["spec"]["ingress"]
        ((peer,),) = among_pods.values()
        assert selected(policy["spec"]["podSelector"]) == selected(peer.pop("podSelector")) == own and not peer
        assert from_anywhere == {"ports": [{"protocol": "TCP", "port": 8265}]}
        assert policy["spec"]["policyTypes"] == ["Ingress"]
        assert [each["uid"] for each in policy["metadata"]["ownerReferences"]] == [cluster["metadata"]["uid"]]

        plane.http.delete(f"{policies_of(site.namespace)}/{name}").raise_for_status()
        for _ in range(2):  # a retry takes over a cluster without a policy, and one with
            site.pool("pool.kubernetes.node_selector={nowhere: at-all}")._acquire()
            assert [each["spec"]["podSelector"] for each in plane.items(policies_of(site.namespace))] == [
                policy["spec"]["podSelector"]
            ]


@pytest.mark.slow
def test_the_policy_goes_with_its_cluster(plane, site):
    plane.collect_garbage()
    with taken(site.pool()):
        assert plane.items(policies_of(site.namespace))
    eventually(lambda: not plane.items(policies_of(site.namespace)), seconds=90)


def test_a_role_that_may_make_no_policy_gets_no_cluster(plane, site):
    roles = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{site.namespace}/roles"
    rules = [each for each in plane.items(roles)[0]["rules"] if each["resources"] != ["networkpolicies"]]
    plane.patch(f"{roles}/reprise", {"rules": rules})
    pool = site.pool()
    with pytest.raises(InputError, match=r"forbidden.*Let the role `create` the `networkpolicies`"), taken(pool):
        pass
    assert (site.clusters(), site.logged, site.record.exists()) == ({}, [], False)


def test_the_values_of_the_pods_secrets_are_hidden_whatever_their_names(plane, site, monkeypatch):
    monkeypatch.setenv(DECLARED_NAMES, "")
    pool = site.pool("pool.kubernetes.variables_from=[judge]")
    with pytest.raises(InputError, match=r"Secret `judge`.*not found.*variables_from"), taken(pool):
        pass
    secret = {"metadata": {"name": "judge"}, "stringData": {"JUDGE": "only-in-the-pod\n"}}
    plane.post(f"/api/v1/namespaces/{site.namespace}/secrets", secret)
    with taken(pool):
        assert (without_secrets("401 for only-in-the-pod"), declared_names()) == ("401 for [hidden]", ["JUDGE"])


def test_pods_that_fit_nowhere_give_the_schedulers_reason(site):
    site.start_operator()
    pool = site.pool("pool.spare_devices=40", "pool.nodes=2", "pool.timeout_seconds=1")
    message = fails_to_fill(pool, site, awaited="worker-1 are pending: Unschedulable")
    assert "Insufficient huawei.com/Ascend910" in message and "NPU, and Ray's nodes have none" in message


def test_an_image_that_cannot_be_pulled_is_named(site):
    site.start_operator()
    pool = site.pool("pool.timeout_seconds=1", image=UNKNOWN_IMAGE)
    assert "pending: ImagePullBackOff: manifest unknown" in fails_to_fill(pool, site, awaited="ImagePull")


SUSPENDED = "pool.kubernetes.patch=[{op: add, path: /spec/suspend, value: true}]"  # as Kueue's webhook does
IN_A_QUEUE = ["pool.kubernetes.labels={kueue.x-k8s.io/queue-name: team}", "pool.kubernetes.driver_mounts.npu=[]"]


@pytest.fixture(scope="module")
def workloads(plane):
    """Kueue's kind of object, with any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": "kueue.x-k8s.io", "scope": "Namespaced", "names": {"kind": "Workload", "plural": "workloads"}}
    spec["versions"] = [{"name": "v1beta2", "served": True, "storage": True, "schema": schema}]
    metadata = {"name": "workloads.kueue.x-k8s.io", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    plane.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {"metadata": metadata, "spec": spec})
    eventually(lambda: plane.http.get("/apis/kueue.x-k8s.io/v1beta2/workloads").is_success)
    return "/apis/kueue.x-k8s.io/v1beta2/namespaces/{}/workloads"


@pytest.mark.parametrize(
    ("reason", "message", "outcome"),
    [
        ("Pending", "insufficient unused quota for huawei.com/Ascend910, 8 more needed", KeyboardInterrupt),
        ("Inadmissible", "LocalQueue team doesn't exist", EngineError),
    ],
)
def test_waiting_for_kueue_is_no_timeout_unless_it_is_hopeless(plane, site, workloads, reason, message, outcome):
    pool = site.pool(SUSPENDED, *IN_A_QUEUE, "pool.timeout_seconds=1")
    ask, asked = pool._waiting_for, []

    def twice():
        asked.append(time.monotonic())
        if asked[-1] - asked[0] > 5:
            raise KeyboardInterrupt
        return ask()

    with taken(pool):
        (cluster,) = site.clusters().values()
        metadata = {"name": "own", "labels": {"kueue.x-k8s.io/job-uid": cluster["metadata"]["uid"]}}
        conditions = [{"type": "QuotaReserved", "status": "False", "reason": reason, "message": message}]
        workload = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "metadata": metadata}
        plane.post(workloads.format(site.namespace), workload | {"status": {"conditions": conditions}})
        pool._waiting_for = twice
        with pytest.raises(outcome):
            pool._wait_until_full()
    start = "waiting in the queue." if outcome is KeyboardInterrupt else "waiting."
    assert site.logged[-1] == f"{start} Kueue holds the pool in `team`: {message}."


def test_a_pool_that_a_queue_admits_again_and_again_and_that_never_starts_times_out(site, monkeypatch):
    monkeypatch.setattr("reprise.engines.pools.remote._QUEUE_POLL_SECONDS", 0)
    monkeypatch.setattr("reprise.engines.pools.remote._POLL_SECONDS", 0.3)
    pool = site.pool("pool.timeout_seconds=1")
    pool._waiting_for = iter([Wait("no quota", is_queued=True), Wait("no image"), Wait("no image")] * 9).__next__
    with pytest.raises(EngineError, match=r"did not fill in 1 s.*no image"):
        pool._wait_until_full()


def test_waiting_for_volcano_is_shown_and_pods_that_are_no_gang_are_refused(plane, site):
    pool = site.pool("pool.kubernetes.scheduler_name=volcano", "pool.kubernetes.node_selector={rack: a}")
    pods, said = f"/api/v1/namespaces/{site.namespace}/pods", "pod group is not ready, 2 Pending, 2 minAvailable"
    with taken(pool):
        ((name, cluster),) = site.clusters().items()
        names = [plane.post(pods, pod)["metadata"]["name"] for pod, _ in pods_of(cluster)]
        with pytest.raises(InputError, match="--batch-scheduler=volcano"):
            pool._waiting_for()
        for pod in names:  # as KubeRay does with that flag
            plane.patch(
                f"{pods}/{pod}", {"metadata": {"annotations": {"scheduling.k8s.io/group-name": f"ray-{name}-pg"}}}
            )
        assert not (wait := pool._waiting_for()).is_queued and "No scheduler named `volcano`" in wait.reason
        for pod in names:  # as Volcano does
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": said}
            plane.patch(f"{pods}/{pod}/status", {"status": {"conditions": [condition]}})
        assert (wait := pool._waiting_for()).is_queued and said in wait.reason


def test_a_pod_that_is_taken_away_is_a_preemption_and_one_that_crashes_is_not(plane, site):
    pool, pods = (
        site.pool("pool.kubernetes.node_selector={nowhere: at-all}"),
        f"/api/v1/namespaces/{site.namespace}/pods",
    )
    with taken(pool):
        ((name, cluster),) = site.clusters().items()
        head, worker = (f"{pods}/{plane.post(pods, pod)['metadata']['name']}" for pod, _ in pods_of(cluster))
        for pod in (head, worker):
            plane.patch(f"{pod}/status", {"status": {"phase": "Running"}})
        pool._waiting_for()
        plane.patch(
            f"{head}/status", {"status": {"containerStatuses": [{"name": "ray-head", "state": {"waiting": {}}}]}}
        )
        assert pool.preemption() is None
        condition = {"type": "DisruptionTarget", "status": "True", "message": "preempting for a higher priority"}
        plane.patch(f"{worker}/status", {"status": {"conditions": [condition]}})
        assert pool.preemption() == f"Pod {name}-worker-0 was taken away: preempting for a higher priority."
        plane.http.delete(worker).raise_for_status()
        assert pool.preemption() == f"Pod {name}-worker-0 was taken away."


def test_the_rights_and_the_manifest_are_tried_without_making_anything(plane, site, workspace):
    def try_with(*overrides):
        KubeRayPool.require_access(site.pool(*overrides)._recipe, workspace)

    try_with()
    with pytest.raises(InputError, match=r"unknown field .*spec\.colour"):
        try_with("pool.kubernetes.patch=[{op: add, path: /spec/colour, value: red}]")
    with pytest.raises(InputError, match=r"Operation 1 of `pool.kubernetes.patch` cannot be applied at /spec/a/b"):
        try_with("pool.kubernetes.patch=[{op: add, path: /spec/a/b, value: 1}]")
    roles = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{site.namespace}/roles"
    rules = [each | {"verbs": ["get", "list"]} for each in plane.items(roles)[0]["rules"]]
    plane.patch(f"{roles}/reprise", {"rules": rules})
    with pytest.raises(
        InputError, match="may not: create rayclusters, patch rayclusters, delete rayclusters, create n"
    ):
        try_with()
    assert site.clusters() == {}


def test_one_cluster_is_made_and_deleted_though_a_fifth_of_the_requests_fail(plane, site, company, monkeypatch):
    file = plane.kubeconfig("reprise", site.namespace)
    settings = yaml.safe_load(file.read_text())
    server = {"server": company.publish("kubernetes", plane.url), "certificate-authority": str(company.bundle)}
    file.write_text(yaml.safe_dump(settings | {"clusters": [{"name": "c", "cluster": server}]}))
    for company.failing, company.faults in [(0.2, FAULTS)] * 3 + [(0.4, ["reply lost"])] * 2:
        with taken(site.pool()):
            assert len(site.clusters()) == 1
        assert site.clusters() == {}
    assert company.count("kubernetes", "failed") > 5


def test_the_manuals_worker_is_a_deployment_that_the_server_takes(plane, site):
    deployment = yaml.safe_load(re.search(r"```yaml\n(apiVersion: apps/v1.*?)```", manual(), re.DOTALL)[1])
    made = plane.post(f"/apis/apps/v1/namespaces/{site.namespace}/deployments", deployment, dryRun="All")
    assert made["spec"]["template"]["spec"]["containers"][0]["command"][:3] == ["prefect", "worker", "start"]


def test_a_missing_operator_is_named_and_a_cancel_releases_the_pool(site):
    pool = site.pool()

    def cancel(message):
        if "operator must watch" in message:
            assert len(site.clusters()) == 1
            raise KeyboardInterrupt

    pool._logger = Logger(cancel, pytest.fail)
    with pytest.raises(KeyboardInterrupt), pool.running():
        pass
    assert site.clusters() == {}


def test_a_namespace_that_is_not_ours_leaves_no_record(site):
    with (
        pytest.raises(InputError, match=r"namespace `default`.*forbidden"),
        site.pool("pool.kubernetes.namespace=default").running(),
    ):
        pass
    assert not site.record.exists()


def test_the_pool_of_a_killed_flow_without_a_job_deletes_itself(site, workspace):
    site.pool("pool.kubernetes.grace_seconds=1")
    flow = f"""
import sys
from pathlib import Path
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.store.runs import Run
from reprise.engines.pools.base import Logger
from reprise.engines.pools.kuberay.pool import KubeRayPool
workspace, environment = Path(sys.argv[1]), Environment(digest="", python="python", built=False, image="{IMAGE}")
with KubeRayPool(Run.open(workspace / "runs/abc123"), workspace, environment, Logger(print, print)).running(): pass
"""
    with subprocess.Popen([sys.executable, "-c", flow, workspace]) as process:
        try:
            watcher = eventually(lambda: site.record.exists() and ClusterRecord.read(site.record).watcher, seconds=60)
            assert site.clusters()
        finally:
            psutil.Process(process.pid).kill()
    eventually(lambda: not site.clusters() and not watcher.find(), seconds=60)
    assert (collect().exit_code, site.record.exists()) == (0, False)


def test_down_deletes_the_pool_of_a_flow_that_crashed(site):
    crashing = site.pool()
    with crashing.lease.held():
        crashing._acquire()
    assert len(site.clusters()) == 1
    assert (_execute(["down"]).data, site.clusters(), site.record.exists()) == ({"stopped": True}, {}, False)


def test_gc_removes_what_is_ours_and_expired_and_nothing_else(plane, site):
    manifest = yaml.safe_load(rendered()[0])
    ours = manifest["metadata"]["labels"] | {"reprise/expires": "1"}
    for name, labels in {
        "expired": ours,
        "fresh": manifest["metadata"]["labels"],
        "pinned": ours | {"reprise/expires": "never"},
        "another-workspaces": ours | {"reprise/owner": "0123456789abcdef"},
        "another-tools": {"reprise/expires": "1"},
    }.items():
        plane.post(clusters_of(site.namespace), manifest | {"metadata": {"name": name, "labels": labels}})
    assert collect().data["removed"] == []  # no run of this workspace has been there

    seen = site.clusters()["expired"]
    plane.patch(f"{clusters_of(site.namespace)}/expired", {"metadata": {"labels": {"reprise/expires": "2"}}})
    access = Access.of(site.pool()._settings.kubernetes)
    assert not delete_unchanged(Namespace(access), seen)

    outcome = collect("pool.kind=kuberay")
    assert ([each["name"] for each in outcome.data["removed"]], outcome.exit_code) == (["expired"], 0)
    assert site.clusters().keys() == {"fresh", "pinned", "another-workspaces", "another-tools"}


def test_gc_keeps_an_expired_pool_whose_head_it_cannot_ask(plane, site):
    manifest = yaml.safe_load(rendered("pool.kubernetes.node_selector={nowhere: at-all}")[0])
    manifest["metadata"]["labels"]["reprise/expires"] = "1"
    head, pods = pods_of(manifest)[0][0], f"/api/v1/namespaces/{site.namespace}/pods"
    plane.post(clusters_of(site.namespace), manifest)
    plane.post(pods, head)
    plane.patch(f"{pods}/{head['metadata']['name']}/status", {"status": {"phase": "Running"}})
    outcome = collect("demo", "pool.kind=kuberay")
    assert (outcome.exit_code, "may have a live job" in outcome.problem, len(site.clusters())) == (1, True, 1)
