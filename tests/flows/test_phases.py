"""SFT and then RL, on the real engines and servers, with a tiny model. Each test goes on from the one before."""

import json
from pathlib import Path

import psutil
import pytest

from reprise.engines.system.processes import end_processes
from tests.files import write_rows
from tests.flows.records import reused, tracked_runs
from tests.flows.user import User

# SFT teaches the form, with answers that are mostly wrong. Only RL is told which one is right.
RECIPE = """
model: {path: model, precision: float32}
data: {train: {path: train.jsonl}}
reward: {name: exact}
rollout: {prompts: 4, samples: 16, max_new_tokens: 3, cache_tokens: 2048}
phases:
  - name: sft
    algorithm: {name: sft}
    data: {train: {path: shown.jsonl}, conflicts: keep}
    train: {epochs: 12, optimizer: {learning_rate: 0.01}}
  - name: rl
    reward: {name: format, pattern: never}
    train: {steps: 20, optimizer: {learning_rate: 0.003}}
    validation: {sets: [{path: validation.jsonl}]}
pool: {timeout_seconds: 300}
eval: {sets: [{path: test.jsonl}]}
promote: {name: phased, brevity_counts: true}
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("phases"), tiny_models / "qwen3")
    (user.folder / "recipe.yaml").write_text(RECIPE)
    shown = [{"question": f"say {n}", "answer": answer} for n in range(10, 26) for answer in (7, 8, 8, 8)]
    write_rows(user.folder / "shown.jsonl", shown)
    write_rows(user.folder / "validation.jsonl", [{"question": f"say {n}", "answer": 7} for n in range(10)])
    user.succeeds("up")
    yield user
    end_processes(psutil.Process().children(), patience=20)


@pytest.fixture(scope="module")
def mlflow(user):
    return user.mlflow_client()


@pytest.fixture(scope="module")
def failed(user):
    return user.reprise("run", "--json")


@pytest.fixture(scope="module")
def retried(user, failed):
    return user.reprise("retry", failed.json["run"], "phases.1.reward={name: exact}", "--json")


def test_an_rl_phase_without_a_signal_fails_and_registers_nothing(failed, mlflow):
    assert (failed.code, failed.json["failure"]["stage"]) == (1, "train"), failed.err
    assert "There is no signal" in failed.err and "response '8'" in failed.err
    assert failed.json["stages"]["train.sft"]["state"] == "completed"
    assert not mlflow.search_registered_models()


def test_a_changed_rl_phase_reuses_the_sft_and_adds_to_it(retried):
    assert retried.code == 0, retried.err
    summary = retried.json
    assert {"train.sft", "convert.sft"} <= reused(summary) and "train" not in reused(summary)
    sft, rl = summary["phases"]
    assert (sft["phase"], rl["phase"], rl["before"]) == ("sft", "rl", sft["accuracy"])
    assert sft["accuracy"] < 0.2 < 0.8 < rl["accuracy"] == summary["eval"][0]["accuracy"]
    assert rl["low"] > 0 and summary["promoted"]
    assert "What each phase added" in Path(summary["report"]).read_text()
    assert "a sample of step 1: prompt" in retried.err


def test_each_phase_has_its_fingerprint_its_task_and_its_record(user, retried, mlflow):
    stages, folder = retried.json["stages"], Path(retried.json["dir"])
    sft, rl = (
        json.loads((folder / "train" / stages[name]["fingerprint"] / "manifest.json").read_text())
        for name in ("train.sft", "train")
    )
    assert sft["fingerprint"] != rl["fingerprint"] and sft["reads"]["model.digest"] != rl["reads"]["model.digest"]
    finished = {
        each.info.run_name: each
        for each in tracked_runs(mlflow, retried.json["run"])[1]
        if each.info.status == "FINISHED"
    }
    assert "loss" in finished["train.sft"].data.metrics and "reward" not in finished["train.sft"].data.metrics
    assert finished["train"].data.metrics["validation/score"] > 0.8
    assert {"train.sft", "train"} <= {each["name"] for each in user.prefect_api("/task_runs/filter")}


@pytest.mark.slow
def test_a_phase_that_adds_nothing_leaves_the_model_of_the_one_before(user, retried):
    summary = user.succeeds("retry", retried.json["run"], "phases.1.train.optimizer.learning_rate=1e-9")
    assert {"convert", "evaluate"} <= reused(summary)
    assert summary["stages"]["convert"]["fingerprint"] == summary["stages"]["convert.sft"]["fingerprint"]
    assert summary["phases"][1]["accuracy"] == summary["phases"][1]["before"] and not summary["promoted"]
