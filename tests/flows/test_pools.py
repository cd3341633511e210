"""`pool render`, `gc`, what is refused in the `pool` section, and whole runs on the remote kinds."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.pool import Kubernetes, Mount
from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.backends import require_pool
from reprise.engines.pools.base import pool_lease
from reprise.engines.pools.kuberay.pool import require_mounted
from reprise.engines.pools.local import LocalPool
from reprise.engines.system.processes import end_processes
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from tests.engine_pytest import engine_python
from tests.engines.pools.conftest import workspace  # noqa: F401
from tests.engines.pools.control_plane import clusters_of, control_plane
from tests.engines.pools.sites import AWKWARD, UNTIL_TOLD, new_run
from tests.engines.pools.stand_in import operating
from tests.flows.records import files_with, steps_by_attempt
from tests.flows.user import STEPS, User
from tests.watching import descendants, eventually

pytestmark = pytest.mark.usefixtures("workspace")

IMAGE = "registry.invalid/engines@sha256:" + "1" * 64
KUBERAY, EXISTING = ["pool.kind=kuberay"], ["pool.kind=existing", "pool.address=http://head.invalid:8265"]


def rendered(*words):
    outcome = _execute(["pool", "render", *words])
    assert outcome.exit_code == 0, outcome.problem
    return next(yaml.safe_load_all(outcome.text))


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def flags_of(group):
    """As the shell reads the line that KubeRay makes of them."""
    line = " ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items())
    return dict(word.split("=", 1) for word in shlex.split(line))


def sources_of(group):
    volumes = {volume.pop("name"): volume for volume in group["template"]["spec"]["volumes"]}
    return {mount["mountPath"]: volumes[mount["name"]] for mount in container_of(group)["volumeMounts"]}


def test_the_shipped_recipe_renders_for_ascend_without_a_site_file():
    manifest, home = rendered("qwen3-4b-dapo"), os.environ["REPRISE_HOME"]
    head, (workers,) = manifest["spec"]["headGroupSpec"], manifest["spec"]["workerGroupSpecs"]
    assert container_of(workers)["resources"]["limits"] == {"huawei.com/Ascend910": "8"}
    assert [json.loads(flags_of(group)["--resources"])["NPU"] for group in (head, workers)] == [0, 8]
    assert "limits" not in container_of(head)["resources"]
    assert container_of(workers)["image"] == "IMAGE.REPOSITORY@sha256:DIGEST-FROM-THE-IMAGE-STAGE"
    for sources in map(sources_of, (head, workers)):
        assert sources[home] == {"hostPath": {"path": home, "type": "Directory"}}
        assert sources["/usr/local/Ascend/driver"]["hostPath"]["type"] == "Directory"
        assert sources["/etc/hccn.conf"] == {"hostPath": {"path": "/etc/hccn.conf", "type": "File"}}
        assert sources["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert {"reprise/owner", "reprise/expires"} <= manifest["metadata"]["labels"].keys()
    assert manifest["spec"]["authOptions"] == {"mode": "token"}


def test_one_site_serves_both_accelerators(tmp_path):
    site = [
        f"image.prebuilt={IMAGE}",
        "pool.nodes=2",
        "pool.kubernetes.device_resource.npu=huawei.com/npu",
        "pool.kubernetes.mounts=" + json.dumps([{"path": str(tmp_path), "claim": "team"}]),
    ]
    (ascend,) = rendered("qwen3-4b-dapo", *site)["spec"]["workerGroupSpecs"]
    (nvidia,) = rendered("qwen3-4b-dapo", *site, "pool.accelerator=cuda")["spec"]["workerGroupSpecs"]
    assert container_of(ascend)["resources"]["limits"] == {"huawei.com/npu": "4"}
    assert container_of(nvidia)["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert (nvidia["replicas"], flags_of(nvidia)["--num-gpus"], container_of(nvidia)["image"]) == (2, "4", IMAGE)
    sources = sources_of(nvidia)
    assert sources.keys() == {"/dev/shm", str(tmp_path)}
    assert sources[str(tmp_path)] == {"persistentVolumeClaim": {"claimName": "team"}}


def test_each_workspace_has_an_owner_of_its_own(tmp_path, monkeypatch):
    owners = [rendered("demo")["metadata"]["labels"]["reprise/owner"] for _ in range(2)]
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "another"))
    assert owners[0] == owners[1] != rendered("demo")["metadata"]["labels"]["reprise/owner"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["pool.kind=existing"], "needs `pool.address`"),
        (["pool.address=http://head.invalid"], "`pool.address` is for a pool of kind `existing`"),
        ([*KUBERAY, "pool.token_file=/token"], "`pool.token_file` is for"),
        ([*EXISTING, "pool.kubernetes.namespace=team"], "`pool.kubernetes` is for"),
        ([*EXISTING, "pool.address=ray://head.invalid:10001"], "such as http://head:8265"),
        ([*EXISTING, "pool.address=http://head.invalid:port"], "such as http://head:8265"),
        ([*EXISTING, "pool.address=http://me:hunter2@head.invalid"], "has credentials"),
        ([*EXISTING, "pool.token_file=/no/token"], "Cannot read /no/token"),
        (["pool.environment.HF_TOKEN=hunter2"], "HF_TOKEN looks like a secret"),
        (["pool.environment.judge_api_key=hunter2"], "looks like a secret"),
        (["pool.environment.HTTPS_PROXY=http://me:hunter2@proxy.invalid"], "looks like a secret"),
        (["pool.environment={'A B': 1}"], "not a variable's name"),
        (["pool.accelerator=npu", "pool.environment.ASCEND_RT_VISIBLE_DEVICES=0"], "where Ray starts"),
        (["pool.network_interface=lo", "pool.environment.GLOO_SOCKET_IFNAME=eth0"], "both set"),
        (["pool.device_type=a;b"], "not a label's value"),
        (KUBERAY, "There is no kubeconfig at .*no kubeconfig"),
        ([*KUBERAY, "pool.kubernetes.namespace=My Team"], "not a Kubernetes name"),
        ([*KUBERAY, "pool.kubernetes.device_resource.ascend=a/b"], "there is no `ascend`"),
        ([*KUBERAY, "pool.kubernetes.mounts.0.path=models"], "not an absolute path"),
        ([*KUBERAY, "pool.kubernetes.mounts=[{path: /a}, {path: /a/, claim: b}]"], "mount /a twice"),
        ([*KUBERAY, "pool.kubernetes.labels={reprise/expires: never}"], "sets the label reprise/expires"),
        ([*KUBERAY, "pool.kubernetes.patch={op: remove, path: /spec}"], "and under it a list"),
        ([*KUBERAY, "pool.accelerator=npu", "pool.kubernetes.scheduler_name=volcano"], "Set `pool.kubernetes.node_sel"),
        ([*KUBERAY, "pool.kubernetes.more_resources.memory=1"], "other keys decide"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_refuses(overrides, message):
    with pytest.raises(InputError, match=message) as refusal:
        require_pool(read_recipe("demo", overrides, Path.cwd()))
    assert "hunter2" not in str(refusal.value)


def test_variables_that_only_sound_like_secrets_pass():
    names = ["TOKENIZERS_PARALLELISM", "SGLANG_MAX_TOKENS", "PATH", "KEYBOARD"]
    recipe = read_recipe("demo", [f"pool.environment.{name}=1" for name in names], Path.cwd())
    assert list(recipe.pool.environment) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("users: [{token: hunter2", "is not a kubeconfig"),
        ("", "is not a kubeconfig"),
        ("{clusters: [], users: [], contexts: [{name: lab, context: {}}]}", "no current context.*one of: lab"),
    ],
)
def test_refuses_a_kubeconfig_without_quoting_it(tmp_path, content, message):
    (tmp_path / "config").write_text(content)
    with pytest.raises(InputError, match=message) as refusal:
        require_pool(read_recipe("demo", [*KUBERAY, f"pool.kubernetes.kubeconfig={tmp_path}/config"], tmp_path))
    assert "hunter2" not in str(refusal.value)


def test_refuses_storage_that_the_pods_could_not_use(tmp_path):
    read_only = "pool.kubernetes.mounts=" + json.dumps([{"path": str(tmp_path), "read_only": "true"}])
    assert "cannot be `read_only`" in _execute(["pool", "render", "demo", read_only]).problem
    home, models = tmp_path / AWKWARD, tmp_path / "models"
    (home / "link").symlink_to(models / "tiny")
    for model in (models / "tiny", home / "link"):
        require_mounted(Kubernetes(mounts=(Mount(path=str(models)),)), home, model)
        with pytest.raises(InputError, match=f"would not see the model at {models}/tiny"):
            require_mounted(Kubernetes(), home, model)


def test_a_local_job_on_another_machine_is_not_started_a_second_time(tmp_path):
    (folder := new_run(tmp_path, "abc123").cluster_folder).mkdir(parents=True)
    elsewhere = {"address": "", "python": "", "devices": 1, "keeper": {"pid": 1, "started": -1}, "scratch": "absent"}
    (folder / "head.json").write_text(json.dumps({"format": 1, "host": "worker-2", **elsewhere}))
    for call in (LocalPool.require_within_reach, LocalPool.release):
        with pool_lease(folder).held(), pytest.raises(InputError, match="still running on worker-2"):
            call(folder)
    LocalPool.release(folder)  # its job has ended
    assert not (folder / "head.json").exists()


@pytest.mark.integration
def test_gc_ends_what_a_killed_supervisor_left_but_not_a_pool_in_use(tmp_path):
    run, python = new_run(tmp_path / AWKWARD, "abc123"), tmp_path / "wrappers" / "python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nprintf 12345 > "$TMPDIR/log"\nexec "{sys.executable}" -c "{UNTIL_TOLD}" never\n')
    python.chmod(0o755)
    pool, before = LocalPool(run.cluster_folder, python, find_accelerator("cpu"), devices=1), set(descendants())
    with pool.lease.held():
        head = pool._start([0, 0, 0, 0])
        eventually(lambda: (head.scratch / "log").exists() and (head.scratch / "log").stat().st_size)
        head.supervisor.find().send_signal(signal.SIGKILL)
        eventually(lambda: not head.supervisor.find())
        assert _execute(["gc"]).data["removed"] == []
    assert len(set(descendants()) - before) == 1

    collected = _execute(["gc"]).data
    assert [(each["kind"], each["run"]) for each in collected["removed"]] == [("local", "abc123")]
    assert collected["freed_bytes"] == len("12345") + len("{}\n")
    assert (set(descendants()) - before, head.scratch.exists()) == (set(), False)
    assert _execute(["gc"]).data["freed_bytes"] == 0


@pytest.fixture
def user(tmp_path, tiny_models):
    yield User(tmp_path, tiny_models / "qwen3")
    end_processes(psutil.Process().children(), patience=20)


TALKATIVE = """
import os, random

def reward(response, answer):
    os.system("echo the judge has ${name} >&2")
    if random.random() < 0.03:
        raise PermissionError("401 for " + os.environ["{name}"])
    return float(response.endswith("7"))
"""
ON_THE_NODES = "only-the-nodes-have-it"


def use_a_reward_that_shows(user, name):
    (user.folder / "talkative.py").write_text(TALKATIVE.format(name=name))
    user.use_reward("talkative.py:reward")


def assert_hidden(user):
    assert files_with(ON_THE_NODES, user.root) == []
    showing = {file.name for file in files_with("401 for [hidden]", user.root)}
    assert "job.log" in showing and any(name.startswith("prefect.db") for name in showing)
    assert files_with("the judge has [hidden]", user.workspace / "runs")


@pytest.mark.slow
def test_a_whole_run_on_an_existing_cluster_leaves_it_and_its_jobs_running(user, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN_PROD", ON_THE_NODES)  # the user's variables were copied before
    use_a_reward_that_shows(user, "JUDGE_TOKEN_PROD")
    theirs = LocalPool(tmp_path / "theirs", engine_python(), find_accelerator("cpu"), devices=2)
    with theirs.running() as api:
        theirs.submit("theirs", ["-c", UNTIL_TOLD, "never"], tmp_path, tmp_path / "log")
        site = f"pool.address={api.address}", f"pool.token_file={tmp_path}/theirs/token", "pool.kind=existing"
        summary = user.succeeds("run", "recipe.yaml", "train.steps=5", f"image.python={engine_python()}", *site)
        assert (summary["state"], api.live_jobs()) == ("completed", ["theirs"])
    assert_hidden(user)


def on_kuberay(plane, namespace, *folders):
    return [
        *KUBERAY,
        f"image.prebuilt={IMAGE}",
        f"image.python={engine_python()}",
        f"pool.kubernetes.kubeconfig={plane.kubeconfig('reprise', namespace)}",
        "pool.kubernetes.mounts=" + json.dumps([{"path": str(each)} for each in folders]),
    ]


@pytest.mark.slow
def test_a_run_on_kuberay_attaches_to_its_job_after_a_crash_and_deletes_its_pool(user, tmp_path, tiny_models):
    (tmp_path / "kubernetes").mkdir()
    with control_plane(tmp_path / "kubernetes") as plane:
        plane.add_node("plain", {})
        namespace = plane.new_namespace()
        secret = {"metadata": {"name": "judge"}, "stringData": {"JUDGE": ON_THE_NODES}}
        plane.post(f"/api/v1/namespaces/{namespace}/secrets", secret)
        use_a_reward_that_shows(user, "JUDGE")
        site = [*on_kuberay(plane, namespace, user.folder, tiny_models), "pool.kubernetes.variables_from=[judge]"]
        with operating(plane, namespace, tmp_path / "operator"):
            started = user.start("reprise", "run", "recipe.yaml", *site)
            started.wait_for("step 1/")
            started.process.kill()
            started.wait()
            (name,) = plane.clusters(namespace)
            retried = user.reprise("retry", user.succeeds("status")["runs"][0]["run"])
            assert (retried.code, plane.clusters(namespace)) == (0, {}), retried.err
            assert f"taking over the RayCluster {name}" in retried.err and "attaching to the job" in retried.err
    shutil.rmtree(tmp_path / "kubernetes")  # which holds the Secret
    assert_hidden(user)


@pytest.mark.slow
def test_a_run_waits_in_a_queue_and_goes_on_from_its_checkpoint_after_a_preemption(user, tmp_path, tiny_models):
    (tmp_path / "kubernetes").mkdir()
    with control_plane(tmp_path / "kubernetes") as plane:
        plane.add_node("plain", {})
        namespace = plane.new_namespace()
        site = [
            *on_kuberay(plane, namespace, user.folder, tiny_models),
            "pool.kubernetes.labels={kueue.x-k8s.io/queue-name: team}",
            "pool.kubernetes.patch=[{op: add, path: /spec/suspend, value: true}]",
        ]

        def suspend(value):
            """As Kueue does."""
            (name,) = plane.clusters(namespace)
            plane.patch(f"{clusters_of(namespace)}/{name}", {"spec": {"suspend": value}})

        with operating(plane, namespace, tmp_path / "operator"):
            started = user.start("reprise", "run", "recipe.yaml", *site, "--json")
            started.wait_for("waiting in the queue. Kueue holds the pool in `team`")
            suspend(False)
            started.wait_for("step 12/")
            suspend(True)
            started.wait_for("preempted. The RayCluster was suspended.")
            eventually(lambda: started.err.read_text().count("waiting in the queue") == 2)
            suspend(False)
            ended = started.wait()
        assert (ended.code, plane.clusters(namespace)) == (0, {}), ended.err
    before, after = steps_by_attempt(ended.json)
    assert 5 < min(after) <= max(before) + 1 and max(after) == STEPS
