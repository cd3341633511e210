"""What `reprise retry` and a second run do after failures and changes, with the real engines and servers."""

import re
from pathlib import Path

import pytest

from reprise.artifacts.files.documents import read_table
from tests.flows.records import reused, stage_folder, tracked_runs
from tests.flows.user import User
from tests.watching import eventually, with_command

pytestmark = pytest.mark.slow


@pytest.fixture
def user(tmp_path, tiny_models):
    with User(tmp_path, tiny_models / "qwen3").servers() as user:
        yield user


def test_a_dead_engine_is_reported_and_the_retry_does_not_train_again(user):
    started = user.start("reprise", "run", "--json")
    started.wait_for("starting SGLang")
    eventually(lambda: with_command("sglang::scheduler"))[0].kill()
    ended = started.wait()

    failure = ended.json["failure"]
    assert (ended.code, ended.json["state"], failure["stage"]) == (1, "failed", "evaluate")
    engines_words = re.fullmatch(r"generator-1 failed: SGLang stopped [^:]+: (.+)\.", failure["message"])[1]
    assert engines_words in " ".join(Path(failure["log"]).read_text().split())
    assert f"Log: {failure['log']}" in ended.err and "Traceback" not in ended.err
    assert not with_command("raylet")

    summary = user.succeeds("retry", ended.json["run"])
    assert (reused(summary), summary["promoted"]) == ({"check", "image", "train", "convert"}, True)
    assert summary["eval"][0]["baseline"] < 0.2 < 0.8 < summary["eval"][0]["accuracy"]


def test_a_damaged_output_is_made_again(user):
    before = user.succeeds("run", "train.steps=5")
    weights = next(Path(before["model"]).glob("*.safetensors"))
    original = weights.read_bytes()
    weights.write_bytes(original[:-4] + bytes(4))

    after = user.succeeds("retry", before["run"], "promote.min_gain=0.1")
    assert reused(after) == {"check", "image", "train", "evaluate"}
    assert weights.read_bytes() == original
    assert "damaged: model/" in after["stages"]["convert"]["reason"]


def test_a_run_with_new_prompts_has_the_champion_respond_to_them(user):
    user.succeeds("run")
    overrides = ["train.steps=2", "train.parallel.tensor=2", "model.precision=bfloat16", "rollout.max_staleness=0"]
    overrides += ["eval.every=2", "alarms.min_entropy=99", "data.system_prompt={{ say }}"]
    flow_run = user.start_deployment(user.succeeds("deploy", "recipe.yaml", *overrides)["deployment"])
    assert user.ending_of(flow_run) == "Completed"

    summary, mlflow = user.record(flow_run), user.mlflow_client()
    assert (summary["promoted"], summary["stages"]["champion"]["state"]) == (False, "completed")
    assert "gain over the champion (version 1)" in summary["verdict"]["reasons"][1]
    rollouts = read_table(stage_folder(summary, "train") / "rollouts/step-000002.parquet").to_pydict()
    assert {version for versions in rollouts["versions"] for version in versions} == {1}
    assert "{{ say }}" in rollouts["prompt"][0]  # which Prefect could have taken for a template
    (training,) = [each for each in tracked_runs(mlflow, summary["run"])[1] if each.info.run_name == "train"]
    assert "at step 1" in training.data.tags["alarm.low_entropy"]
    assert [point.step for point in mlflow.get_metric_history(training.info.run_id, "eval/test/accuracy")] == [0, 2]


def test_an_rl_phase_without_a_signal_fails_and_a_mended_one_reuses_the_sft(user):
    user.use_phases()
    failed = user.reprise("run", "phases.1.reward={name: format, pattern: never}", "--json")
    assert (failed.code, failed.json["failure"]["stage"]) == (1, "train"), failed.err
    assert "There is no signal" in failed.err and "response '8'" in failed.err
    assert not user.mlflow_client().search_registered_models()

    summary = user.succeeds("retry", failed.json["run"], "phases.1.reward={name: exact}")
    assert {"train.sft", "convert.sft"} <= reused(summary) and "train" not in reused(summary)
    assert summary["promoted"]


def test_a_phase_that_adds_nothing_leaves_the_model_of_the_one_before(user):
    user.use_phases()
    summary = user.succeeds("run", "phases.1.train.optimizer.learning_rate=1e-9")
    assert {"convert", "evaluate"} <= reused(summary)
    assert summary["stages"]["convert"]["fingerprint"] == summary["stages"]["convert.sft"]["fingerprint"]
    assert summary["phases"][1]["accuracy"] == summary["phases"][1]["before"] and not summary["promoted"]
