"""The parity deployment on the real engines, with one seed a side. benchmarks/parity.py has several."""

import json

import psutil
import pytest

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.store.curves import steps_of
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.system.processes import end_processes
from tests.flows.records import reused, stage_folder, tracked_runs
from tests.flows.user import User
from tests.watching import eventually, with_command

pytestmark = pytest.mark.slow

# The advantages depend on a reference model. On policy, timing does not choose the groups of the first step.
OVERRIDES = ["algorithm.kl={coefficient: 0.1, applied_to: reward}", "train.steps=20", "rollout.max_staleness=0"]


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("parity"), tiny_models / "qwen3")
    user.urls = user.succeeds("up")
    yield user
    user.reprise("down")
    end_processes(psutil.Process().children(), patience=20)


def runs_of(user):
    """Oldest first."""
    return Workspace(user.workspace).summaries()[0][::-1]


def set_state(user, kind):
    """As the buttons Cancel and Retry do."""
    user.prefect_api(f"/flow_runs/{user.flow}/set_state", state={"type": kind})


def test_a_cancel_stops_the_run_under_way_and_a_retry_keeps_the_finished_one(user):
    parameters = {"second": ["train.backend=fsdp"], "seeds": [5], "margins": {"logprobs": 0.001, "grad_norm": 0.001}}
    user.flow = user.start_deployment("reprise/parity", recipe="recipe.yaml", overrides=OVERRIDES, **parameters)

    def second_is_training():
        flow_run = user.flow_run(user.flow)
        assert flow_run["state_type"] not in ("FAILED", "CRASHED"), flow_run["state"]["message"]
        return len(runs_of(user)) == 2 and with_command("reprise.engines.jobs.train")

    eventually(second_is_training, seconds=300, pause=1)
    set_state(user, "CANCELLING")
    assert user.ending_of(user.flow) == "Cancelled"
    eventually(lambda: not with_command("raylet") and not with_command("prefect.engine"), seconds=60)
    assert [each["state"] for each in runs_of(user)] == ["completed", "cancelled"]

    set_state(user, "SCHEDULED")
    assert user.ending_of(user.flow, count=2) == "Inconclusive", user.flow_run(user.flow)["state"]["message"]
    first, second = runs_of(user)
    assert (reused(first), second["state"]) == ({"check", "image", "train", "convert", "evaluate"}, "completed")
    assert not with_command("raylet")


def test_the_fixed_batch_has_the_figures_of_the_first_step(user):
    (file,) = user.workspace.glob("comparisons/*/verdict.json")
    verdict, (first, _) = json.loads(file.read_text()), runs_of(user)
    logprobs, norm = verdict["findings"][:2]
    assert (logprobs["alike"], norm["alike"], verdict["margins_precede_runs"]) == (True, True, True)
    first_step = steps_of(stage_folder(first, "train"))[0].values
    assert first_step["reward"] > 0, "a later step would be the fixed batch"
    assert norm["first"] == pytest.approx(first_step["grad_norm"], rel=1e-4)

    scored = list(user.workspace.glob("runs/*/parity/*/batch.parquet"))
    ours, theirs = map(read_table, scored)
    assert ours.equals(theirs) and not ours["reference_logprobs"].null_count
    generators = [logprob for answer in ours["logprobs"].to_pylist() for logprob in answer]
    for batch in scored:
        trainers = read_table(batch.with_name("logprobs.parquet"))["logprob"].to_pylist()
        assert trainers == pytest.approx(generators, abs=1e-3)


def test_mlflow_has_the_verdict_and_the_command_finds_the_same_margins(user):
    before = runs_of(user)
    sides = [each["run"] for each in before]
    assert user.reprise("parity", *sides, "--margin", "logprobs=0.1").code == 2
    ended = user.reprise("parity", *sides, "--json")
    assert (ended.code, ended.json["alike"], ended.json["margins"]["logprobs"]) == (1, None, 0.001)
    assert ended.err.count("parity    reused") == 2 and runs_of(user) == before

    mlflow = user.mlflow_client()
    tracked, _ = tracked_runs(mlflow, ended.json["comparison"])
    assert (tracked.info.status, tracked.data.tags["parity.verdict"]) == ("FINISHED", "inconclusive")
    assert tracked.data.metrics["grad_norm/second"] == ended.json["findings"][1]["second"]
    assert "parity.png" in [each.path for each in mlflow.list_artifacts(tracked.info.run_id)]
    assert not mlflow.search_registered_models()
