"""Commands refuse bad input with exit code 2, before any server starts."""

import socket
import subprocess
import sys

import pytest

from reprise.artifacts.store.runs import Progress, Run, RunRecord, StageStatus, run_lock
from reprise.flows.recipe_files import SHIPPED, read_recipe
from tests.flows.user import User
from tests.watching import free_ports


@pytest.fixture
def user(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "llama")
    (user.folder / "empty.jsonl").touch()
    return user


def assert_refused(user, ended, *messages):
    assert ended.code == 2, ended.err
    assert all(message in ended.err for message in messages), ended.err
    assert "Traceback" not in ended.err
    assert not list(user.workspace.glob("services/*/server.log"))


@pytest.mark.parametrize(
    ("arguments", "messages"),
    [
        (["run", "recipe.yaml", "train.step=1"], ["Did you mean `train.steps`"]),
        (["run", "recipe.yaml", "--json", "train.step=1"], ["Did you mean `train.steps`"]),
        (["run", "missing.yaml"], ["no recipe file", "shipped recipe: calculator, demo"]),
        (["run", "recipe.yaml", "data.train.path=gone.jsonl"], ["gone.jsonl does not exist", "Give the path"]),
        (["run", "recipe.yaml", "eval.sets.0.path=empty.jsonl"], ["empty.jsonl is empty", "It needs rows"]),
        (["run", "recipe.yaml", "model.path=./gone"], ["gone is not a folder", "Set `model.path`"]),
        (["run", "recipe.yaml", "train.parallel.tensor=3"], ["The nearest that does is 2"]),
        (["run", "recipe.yaml", "pool.accelerator=abacus"], ["Use one of: cpu"]),
        (["deploy", "recipe.yaml", "data.train.path=empty.jsonl"], ["is empty"]),
        (["deploy", "recipe.yaml", "--cron", "0 22 30 2 *"], ["no schedule that ever fires", "0 22 * * FRI"]),
        (["deploy", "recipe.yaml", "--cron", "0 22 * * 5", "--timezone", "shanghai"], ["such as Asia/Shanghai"]),
        (["deploy", "recipe.yaml", "--timezone", "UTC"], ["no effect without --cron"]),
        (["deploy", "recipe.yaml", "--name", "rerun"], ["one of Reprise's own"]),
        (["run", "recipe.yaml", "eval.sets.0.max_drop=0.1"], ["every set is a guard set"]),
        (["rollback"], ["Give the model's name"]),
        (["retry", "abc"], ["There is no run `abc`", "reprise status"]),
        (["status", "a", "b"], ["Unknown argument b", "reprise status --help"]),
        (["rnu"], ["Did you mean `run`"]),
        ([], ["--help"]),
    ],
    ids=" ".join,
)
def test_is_refused_before_anything_starts(user, arguments, messages):
    assert_refused(user, user.call(*arguments), *messages)


def test_a_model_that_is_not_on_the_hub(user):
    ended = user.reprise("run", "recipe.yaml", "model.path=no/such-model", HF_HUB_OFFLINE="1")
    assert_refused(user, ended, "Cannot find the model no/such-model", "HF_TOKEN")


def test_a_port_in_use(user):
    with socket.create_server(("127.0.0.1", user.mlflow_port)):
        ended = user.reprise("run", "recipe.yaml", "--json")
    assert_refused(user, ended, f"Port {user.mlflow_port}", "in use", "REPRISE_MLFLOW_PORT")
    assert ended.json["state"] == "failed"


def test_a_teams_server_that_does_not_answer_is_named_without_its_password(user):
    ended = user.reprise("run", "recipe.yaml", MLFLOW_TRACKING_URI=f"http://me:hunter2@127.0.0.1:{free_ports(1)[0]}")
    assert_refused(user, ended, "MLflow does not answer at http://127.0.0.1", "MLFLOW_TRACKING_URI")
    assert "hunter2" not in ended.err


class TestAnEarlierRun:
    @pytest.fixture
    def run(self, user):
        progress = Progress(stages={"train": StageStatus(state="running")})
        record = RunRecord(recipe=read_recipe("recipe.yaml", [], user.folder), progress=progress)
        run = Run(user.workspace / "runs/abc123", record)
        run.save()
        return run

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [(["--from", "training"], "The stages are check,"), (["seed=1", "data.train.path=empty.jsonl"], "is empty")],
    )
    def test_is_not_changed_by_a_bad_retry(self, user, run, arguments, message):
        assert_refused(user, user.call("retry", "abc", *arguments), message)
        assert Run.open(run.folder).record == run.record

    @pytest.mark.parametrize(("replicas", "message"), [("0", "at least one"), ("1", "not training now")])
    def test_is_scaled_only_while_it_trains(self, user, run, replicas, message):
        assert_refused(user, user.call("scale", "abc", replicas), message)

    def test_has_one_writer_and_counts_as_failed_once_that_has_gone(self, user, run):
        with run_lock(run.folder):
            assert_refused(user, user.call("retry", "abc"), "going on in another process")
            assert user.call("status", "abc", "--json").json["state"] == "running"
        (summary,) = user.call("status", "--json").json["runs"]
        assert (summary["state"], summary["stages"]["train"]["state"]) == ("failed", "failed")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"pydantic", "httpx"}), (["run", "demo", "trian.steps=1"], {"transformers", "huggingface_hub"})],
)
def test_help_and_typos_import_nothing_slow(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-c", "from reprise.flows.cli import main; main()", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "argparse" in imported
    assert not imported & {"prefect", "mlflow", "torch", *unwanted}


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.yaml")), ids=lambda file: file.stem)
def test_a_shipped_recipe_loads_beside_a_folder_of_its_name(tmp_path, file):
    (tmp_path / file.stem).mkdir()
    assert read_recipe(file.stem, ["seed=5"], tmp_path).seed == 5
