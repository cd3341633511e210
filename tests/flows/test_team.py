"""A team's own Prefect and MLflow on PostgreSQL, its own worker, and its object store."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from mlflow import MlflowClient
from pyarrow import fs

from reprise.flows.servers.declaration import declared_deployments
from reprise.flows.servers.local import QUIET
from tests.engine_pytest import ROOT
from tests.flows.records import files_with, manifest, tracked_runs
from tests.flows.team_servers import SECRET_KEY, answers, postgres, seaweed, server
from tests.flows.user import User
from tests.watching import free_ports

pytestmark = pytest.mark.slow
SETTINGS = [
    "train.steps=2",
    "train.optimizer.weight_decay=0.1",
    "promote.min_gain=-1",
    "storage.uri=s3://models/team é",
]


@pytest.fixture
def user(tmp_path_factory, tiny_models):
    user, folder = User(tmp_path_factory.mktemp("team"), tiny_models / "qwen3"), tmp_path_factory.mktemp("servers")
    prefect, mlflow = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    with ExitStack() as running:
        database = running.enter_context(postgres("prefect", "mlflow"))
        storage, user.store = running.enter_context(seaweed(folder / "seaweed", "models"))
        user.environment |= {**QUIET, **storage, "PREFECT_API_URL": f"{prefect}/api", "MLFLOW_TRACKING_URI": mlflow}
        own = {
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"postgresql+asyncpg://{database}/prefect",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }

        def start(name, *words, url):
            log, is_ready = folder / f"{name}-{words[0]}.log", lambda: answers(f"{url}/health")
            running.enter_context(server([sys.executable, "-m", name, *words], log, is_ready, user.environment | own))

        host, store = "--host=127.0.0.1", f"--backend-store-uri=postgresql+psycopg2://{database}/mlflow"
        start(
            "prefect", "server", "start", "--no-ui", host, f"--port={prefect.rpartition(':')[2]}", url=f"{prefect}/api"
        )
        start("mlflow", "server", "--workers=1", store, host, f"--port={mlflow.rpartition(':')[2]}", url=mlflow)
        for words in (["work-pool", "create", "reprise", "--type=process"], ["deploy", "--all"]):
            subprocess.run(
                [user.programs / "prefect", "--no-prompt", *words], cwd=ROOT, env=user.environment, check=True
            )
        start("prefect", "worker", "start", "--pool=reprise", url=f"{prefect}/api")
        user.mlflow = MlflowClient(mlflow, mlflow)
        yield user


@pytest.fixture
def summary(user):
    """Of a run of the checkout's deployment, on the team's worker."""
    parameters = json.dumps({"recipe": "recipe.yaml", "overrides": SETTINGS, "directory": str(user.folder)})
    ended = user.start("prefect", "deployment", "run", "reprise/pipeline", "--params", parameters, "--watch").wait()
    assert ended.code == 0, ended.out + ended.err
    return user.runs()[0]


def test_the_checkouts_deployment_runs_on_the_teams_worker_and_publishes_its_export(user, summary):
    listed = json.loads(user.start("prefect", "deployment", "ls", "--output", "json").wait().out)
    assert sorted(each["name"] for each in listed) == sorted(declared_deployments())
    assert tracked_runs(user.mlflow, summary["run"])[0].info.status == "FINISHED"
    uri = user.mlflow.get_model_version_by_alias("model-rl", "champion").tags["reprise.uri"]
    for file in Path(summary["model"]).iterdir():
        assert user.store.open_input_stream(f"{uri.removeprefix('s3://')}/{file.name}").read() == file.read_bytes()
    stored = user.store.get_file_info(fs.FileSelector("models", recursive=True))
    stages = {each.path.split("/")[3] for each in stored if each.base_name == "manifest.json"}
    assert stages == {"check", "image", "pool", "train", "convert", "evaluate"}
    assert not list(user.workspace.glob("services/*/server.log"))


def test_a_retry_copies_only_what_the_store_lacks(user, summary):
    assert user.succeeds("retry", summary["run"])["stages"]["publish"]["reused"]
    uri = user.mlflow.get_model_version_by_alias("model-rl", "champion").tags["reprise.uri"]
    user.store.delete_file(f"{uri.removeprefix('s3://')}/config.json")
    published = manifest(user.succeeds("retry", summary["run"]), "publish")
    assert published["output"]["copied_bytes"] == Path(summary["model"], "config.json").stat().st_size


@pytest.mark.parametrize("wrong", [{"AWS_SECRET_ACCESS_KEY": "another key"}, {"bucket": "s3://absent/team"}], ids=str)
def test_storage_that_cannot_work_is_found_before_the_pool(user, wrong):
    ended = user.reprise("run", "recipe.yaml", f"storage.uri={wrong.get('bucket', 's3://models')}", "--json", **wrong)
    assert (ended.code, ended.json["stages"]["pool"]["state"]) == (2, "skipped"), ended.err
    assert "The bucket must exist" in ended.err


def test_a_champion_that_the_workspace_has_lost_comes_from_the_store(user, summary):
    shutil.rmtree(summary["dir"])
    second = user.succeeds("run", "recipe.yaml", *SETTINGS, "model.start_from=champion")
    assert Path(manifest(second, "check")["output"]["model"]["folder"]).is_relative_to(user.workspace / "fetched")
    assert (second["verdict"]["rival"], second["promoted"]) == ("1", True)
    assert files_with(SECRET_KEY, user.root) == []
