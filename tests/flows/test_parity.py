"""The parity deployment, which makes its own runs. test_end_to_end.py has `reprise parity` on finished ones."""

import json

import pytest

from reprise.artifacts.files.documents import read_table
from tests.flows.records import reused, steps_by_attempt
from tests.flows.user import User
from tests.watching import eventually, train_drivers, with_command

pytestmark = pytest.mark.slow

# The advantages depend on a reference model. On policy, timing does not choose the groups of the first step.
OVERRIDES = ["algorithm.kl={coefficient: 0.1, applied_to: reward}", "train.steps=20", "rollout.max_staleness=0"]
# So that a random model finds the reward in its first step.
OVERRIDES += ["rollout.samples=48"]


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    with User(tmp_path_factory.mktemp("parity"), tiny_models / "qwen3").servers() as user:
        yield user


@pytest.fixture(scope="module")
def cancelled(user):
    """The flow run, cancelled while its second side trains, and the states of the two runs then."""
    parameters = {"second": ["train.backend=fsdp"], "seeds": [5], "margins": {"logprobs": 0.001, "grad_norm": 0.001}}
    flow_run = user.start_deployment("reprise/parity", recipe="recipe.yaml", overrides=OVERRIDES, **parameters)

    def second_is_training():
        found = user.flow_run(flow_run)
        assert found["state_type"] not in ("FAILED", "CRASHED"), found["state"]["message"]
        return len(user.runs()) == 2 and train_drivers()

    eventually(second_is_training, seconds=600, pause=1)
    user.set_state(flow_run, "CANCELLING")
    assert user.ending_of(flow_run) == "Cancelled"
    eventually(lambda: not with_command("raylet") and not with_command("prefect.engine"), seconds=60)
    return flow_run, [each["state"] for each in user.runs()]


@pytest.fixture(scope="module")
def runs(user, cancelled):
    """After Retry."""
    flow_run, _ = cancelled
    user.set_state(flow_run, "SCHEDULED")
    assert user.ending_of(flow_run, count=2) == "Inconclusive", user.flow_run(flow_run)["state"]["message"]
    assert not with_command("raylet")
    return user.runs()


def test_a_cancel_stops_the_run_under_way_and_a_retry_keeps_the_finished_one(user, cancelled, runs):
    assert cancelled[1] == ["completed", "cancelled"]
    assert (reused(runs[0]), runs[1]["state"]) == ({"check", "image", "train", "convert", "evaluate"}, "completed")
    assert not user.mlflow_client().search_registered_models()


def test_the_fixed_batch_has_the_reference_models_logprobs_and_the_gradient_of_the_first_step(user, runs):
    (file,) = user.workspace.glob("comparisons/*/verdict.json")
    verdict = json.loads(file.read_text())
    logprobs, norm = verdict["findings"][:2]
    assert (logprobs["alike"], norm["alike"], verdict["margins_precede_runs"]) == (True, True, True)
    first_step = steps_by_attempt(runs[0])[0][1]
    assert first_step["reward"] > 0, "a later step would be the fixed batch"
    assert norm["first"] == pytest.approx(first_step["grad_norm"], rel=1e-4)
    ours, theirs = map(read_table, user.workspace.glob("runs/*/parity/*/batch.parquet"))
    assert ours.equals(theirs) and not ours["reference_logprobs"].null_count


def test_the_command_finds_the_same_margins_and_reuses_the_fixed_batch(user, runs):
    sides = [each["run"] for each in runs]
    assert user.reprise("parity", *sides, "--margin", "logprobs=0.1").code == 2
    ended = user.reprise("parity", *sides, "--json")
    assert (ended.code, ended.json["alike"], ended.json["margins"]["logprobs"]) == (1, None, 0.001)
    assert ended.err.count("parity    reused") == 2 and user.runs() == runs
