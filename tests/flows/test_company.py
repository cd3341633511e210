"""Teams on a company's servers, which are reached through its proxy and trusted by its certificate authority."""

import shutil
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import certifi
import httpx
import psutil
import pytest
from mlflow import MlflowClient

from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.local import LocalPool
from reprise.engines.system.processes import end_processes
from reprise.flows.servers.local import QUIET
from tests.company import company_network
from tests.engine_pytest import engine_python
from tests.flows.records import files_with, steps_by_attempt, tracked_runs
from tests.flows.team_servers import SECRET_KEY, answers, seaweed, server
from tests.flows.user import STEPS, User
from tests.hub import hub
from tests.watching import eventually, free_ports
from tests.webhook import webhook

pytestmark = pytest.mark.slow
TOKEN = "hunter2-of-the-gateway"
SERVICES = ("prefect", "mlflow", "ray", "s3", "hub", "hook")
OUTAGE_SECONDS = 60
LOAD = "import mlflow.pyfunc as m; print(m.load_model('models:/{}@champion').predict(['say 12']))"


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_models):
    folder = tmp_path_factory.mktemp("company")
    prefect, mlflow = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    own = {"PREFECT_HOME": str(folder), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **QUIET}
    with ExitStack() as running:
        company, hook = running.enter_context(company_network(folder)), running.enter_context(webhook())
        storage, _ = running.enter_context(seaweed(folder / "seaweed", "models"))
        for url, *words in [
            (f"{prefect}/api", "prefect", "server", "start", "--no-ui"),
            (mlflow, "mlflow", "server", "--workers=1", "--allowed-hosts=*", "--backend-store-uri=sqlite:///mlflow.db"),
        ]:
            command = [sys.executable, "-m", *words, "--host=127.0.0.1", f"--port={httpx.URL(url).port}"]
            running.enter_context(
                server(command, folder / f"{words[0]}.log", lambda u=url: answers(f"{u}/health"), own)
            )
        pool = LocalPool(folder / "ray", engine_python(), find_accelerator("cpu"), devices=2)
        ray = company.publish("ray", running.enter_context(pool.running()).address)
        variables = {
            "PREFECT_API_URL": company.publish("prefect", prefect) + "/api",
            "MLFLOW_TRACKING_URI": company.publish("mlflow", mlflow, token=TOKEN),
            "MLFLOW_TRACKING_TOKEN": TOKEN,
            "AWS_ENDPOINT_URL": company.publish("s3", storage["AWS_ENDPOINT_URL"]),
            "HF_ENDPOINT": company.publish("hub", running.enter_context(hub({"team/tiny": tiny_models / "qwen3"}))),
            "REPRISE_WEBHOOK_URL": company.publish("hook", hook.url),
        }
        remote = ["pool.kind=existing", f"pool.address={ray}", f"pool.token_file={folder}/ray/token"]
        yield SimpleNamespace(
            company=company,
            hook=hook,
            variables=company.variables | storage | variables,
            everything=[*remote, f"image.python={engine_python()}", "model.path=team/tiny", "storage.uri=s3://models"],
            prefect=httpx.Client(base_url=f"{prefect}/api", trust_env=False),
            mlflow=MlflowClient(mlflow, mlflow),
        )
    end_processes(psutil.Process().children(), patience=20)


@pytest.fixture
def new_user(site, tmp_path_factory, tiny_models):
    def new(**variables):
        user = User(tmp_path_factory.mktemp("user"), tiny_models / "qwen3")
        user.environment |= site.variables | {"HF_HOME": str(user.root / "hub")} | variables
        return user

    yield new
    site.company.failing = 0


def assert_trained_once(site, ended):
    assert ended.code == 0, ended.err
    assert [sorted(steps) for steps in steps_by_attempt(ended.json)] == [list(range(1, STEPS + 1))]
    eventually(lambda: tracked_runs(site.mlflow, ended.json["run"])[0].info.status == "FINISHED")
    (train,) = [each for each in tracked_runs(site.mlflow, ended.json["run"])[1] if each.info.run_name == "train"]
    assert len(site.mlflow.get_metric_history(train.info.run_id, "reward")) == STEPS
    assert len(site.mlflow.search_model_versions(f"tags.`reprise.run` = '{ended.json['run']}'")) == 1
    eventually(lambda: ("verdict", ended.json["run"]) in [(each["event"], each["run"]) for each in site.hook.received])


def test_the_doctor_tries_every_service_and_names_what_is_missing(site, new_user):
    def states(*overrides, **variables):
        ended = user.reprise("doctor", "recipe.yaml", *site.everything, *overrides, "--services", "--json", **variables)
        assert TOKEN not in ended.out + ended.err
        return ended.code, {each["name"]: each for each in ended.json["checks"]}

    user = new_user()
    code, checks = states()
    names = ["prefect", "mlflow", "webhook", "object store", "existing pool", "hub model team/tiny"]
    assert (code, {name: each["state"] for name, each in checks.items()}) == (0, dict.fromkeys(names, "passed")), checks

    wrong = {"MLFLOW_TRACKING_TOKEN": "another", "AWS_ACCESS_KEY_ID": "nobody"}
    code, checks = states("model.path=team/other", "pool.token_file=null", **wrong)
    failed = {name: each["detail"] for name, each in checks.items() if each["state"] == "failed"}
    fixes = {"mlflow": "MLFLOW_TRACKING_TOKEN", "object store": "AWS_ACCESS_KEY_ID", "existing pool": "pool.token_file"}
    assert code == 1 and failed.keys() == {*fixes, "hub model team/other"}
    assert all(fix in failed[name] for name, fix in fixes.items())

    _, checks = states(SSL_CERT_FILE=certifi.where())
    assert [name for name, each in checks.items() if "Set SSL_CERT_FILE" in each["detail"]] == names, checks


def test_a_run_loses_nothing_while_a_fifth_of_all_requests_fail(site, new_user):
    user, site.company.failing = new_user(), 0.2
    ended = user.reprise("run", "recipe.yaml", *site.everything, "promote.name=flaky", "--json")
    site.company.failing = 0
    assert_trained_once(site, ended)
    assert all(site.company.count(name, "failed") for name in SERVICES if name != "hook")
    assert files_with(TOKEN, user.root) == files_with(SECRET_KEY, user.root) == []


def test_a_run_loses_nothing_to_an_outage_of_a_minute_of_each_service(site, new_user):
    user, company = new_user(), site.company
    started = user.start("reprise", "run", "recipe.yaml", *site.everything, "promote.name=outages", "--json")
    for line, names in [
        ("run  ", ["hub"]),
        ("step 2/", ["ray", "prefect", "mlflow"]),
        ("evaluate  done", ["s3"]),
    ]:
        eventually(lambda text=line: text in started.err.read_text() or started.process.poll() is not None, pause=0.01)
        for name in names:
            company.cut_off(name, OUTAGE_SECONDS)
    started.wait_for("publish   s3://")
    company.cut_off("mlflow", OUTAGE_SECONDS)
    company.cut_off("hook", 2 * OUTAGE_SECONDS)  # its message comes once MLflow is back
    assert_trained_once(site, started.wait())
    assert all(company.count(name, "outage") for name in SERVICES)


def test_a_login_that_cannot_register_is_refused_before_the_pool(new_user):
    ended = new_user(MLFLOW_TRACKING_TOKEN="expired").reprise("run", "recipe.yaml", "--json")
    assert (ended.code, ended.json["stages"]["pool"]["state"]) == (2, "skipped"), ended.err
    assert "Set MLFLOW_TRACKING_TOKEN" in ended.err


def test_two_teams_keep_their_own_pools_and_deployments(site, new_user):
    def deployments():
        listed = site.prefect.post("/deployments/filter").json()
        return {each["name"]: (each["work_pool_name"], each["parameters"].get("directory")) for each in listed}

    first, second = new_user(), new_user()
    first.succeeds("deploy", "recipe.yaml", "--no-worker")
    before = deployments()
    refused = second.reprise("deploy", "recipe.yaml", "--name=recipe", "--no-worker")
    assert (refused.code, "Set REPRISE_TEAM" in refused.err, deployments()) == (2, True, before)
    named = second.succeeds("deploy", "recipe.yaml", "--no-worker", REPRISE_TEAM="search")["deployment"]
    assert (named, before["recipe"]) == ("reprise/search.recipe", ("reprise", str(first.folder)))
    assert deployments() == before | {f"search.{name}": ("reprise-search", str(second.folder)) for name in before}


def test_a_pool_of_another_type_gets_the_deployments_and_no_worker_here(site, new_user):
    site.prefect.post("/work_pools/", json={"name": "reprise-pods", "type": "kubernetes"}).raise_for_status()
    user = new_user(REPRISE_TEAM="pods")
    assert "worker start --pool reprise-pods" in user.reprise("up").out
    assert site.prefect.get("/deployments/name/reprise/pods.pipeline").json()["work_pool_name"] == "reprise-pods"
    assert site.prefect.get("/work_pools/reprise-pods").json()["type"] == "kubernetes"
    assert not (user.workspace / "services/worker.json").exists()


def test_a_retry_goes_on_from_shared_storage_or_says_why_not_and_another_machine_loads_the_model(site, new_user):
    def attempt(user):
        """As a worker that picks up the flow run. Gives the state in which it ends."""
        worker = user.start("prefect", "worker", "start", "--pool=reprise-retries", "--run-once").wait()
        state = site.prefect.get(f"/flow_runs/{flow_run}").json()["state"]
        retry = {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}, "force": True}
        assert state["type"] in ("FAILED", "COMPLETED"), worker.out + worker.err
        site.prefect.post(f"/flow_runs/{flow_run}/set_state", json=retry).raise_for_status()
        return state

    first, stranger = new_user(REPRISE_TEAM="retries"), new_user()
    deployment = first.succeeds("up", "--no-worker")["deployment"]
    overrides = ["train.steps=3", "train.optimizer.weight_decay=0.1", "promote.min_gain=-1", "promote.name=retried"]
    flow_run = first.start_deployment(deployment, recipe="recipe.yaml", overrides=overrides)
    assert attempt(first)["type"] == "COMPLETED"

    state = attempt(stranger)
    assert state["type"] == "FAILED" and f"{stranger.workspace} on" in state["message"], state
    assert stranger.runs() == []
    backup = shutil.copytree(first.workspace, first.root / "backup", symlinks=True)
    shutil.rmtree(first.workspace)
    shutil.copytree(backup, first.workspace, symlinks=True)
    assert attempt(new_user(REPRISE_HOME=str(first.workspace)))["type"] == "COMPLETED"
    assert first.record(flow_run)["stages"]["train"]["reused"]

    shutil.rmtree(first.workspace / "runs")
    loaded = stranger.start("python", "-c", LOAD.format("retried"), REQUESTS_CA_BUNDLE=str(site.company.bundle)).wait()
    assert loaded.code == 0 and loaded.out.startswith("["), loaded.err
