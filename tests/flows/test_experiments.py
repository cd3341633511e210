"""A week of experiments on the real engines: a trial, a comparison, a fork, and a reward that is gamed."""

import json
from pathlib import Path

import pytest

from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.documents import read_table
from tests.files import write_rows
from tests.flows.records import manifest, stage_folder, steps_by_attempt
from tests.flows.user import User

pytestmark = pytest.mark.slow
GAMED = """
def reward(response, answer):
    return {"score": float("42" in response.split()), "right": answer in response.split()}
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    with User(tmp_path_factory.mktemp("experiments"), tiny_models / "qwen3").servers() as user:
        yield user


@pytest.fixture(scope="module")
def trial(user):
    labels = ["--name", "first", "--tag", "idea=seven", "--note", "Does it learn?", "--trial"]
    return user.succeeds("run", "train.steps=20", "train.keep_checkpoints=9", "pool.price=3", *labels)


@pytest.fixture(scope="module")
def champion(user, trial):
    assert (trial["verdict"], trial["stages"]["promote"]["state"]) == (None, "skipped")
    assert list(user.mlflow_client().search_model_versions()) == []
    rows = (user.folder / "train.jsonl").read_text()
    (user.folder / "train.jsonl").write_text(rows + '{"question": "say 1", "answer": 7}\n')
    assert "the data changed. Undo that" in user.call("promote", "first").err
    (user.folder / "train.jsonl").write_text(rows)
    return user.succeeds("promote", "first")


def test_a_trial_is_recorded_and_meets_the_gate_only_when_it_is_sent_there(user, trial, champion):
    assert (champion["promoted"], champion["trial"], champion["run"]) == (True, False, trial["run"])
    assert all(champion["stages"][name]["reused"] for name in ("train", "convert", "evaluate"))
    mlflow = user.mlflow_client()
    run = mlflow.get_run(mlflow.get_model_version_by_alias("model-rl", "champion").run_id)
    tags = [run.data.tags[key] for key in ("mlflow.runName", "mlflow.note.content", "tag.idea")]
    assert tags == ["first", "Does it learn?", "seven"]
    assert len(mlflow.load_table(run.info.experiment_id, "samples.json", [run.info.run_id])) == 200


def test_usage_counts_the_tokens_that_are_stored_and_the_time_of_the_jobs(trial, champion):
    usage, folder = trial["usage"], stage_folder(trial, "train")
    rows = [row for file in folder.glob("rollouts/*") for row in read_table(file).to_pylist()]
    mixed = {row["group"] for row in rows if row["reward"]} & {row["group"] for row in rows if not row["reward"]}
    # A step in which no group's rewards differ still passes one response, of up to 3 tokens, through the trainer.
    idle = sum(not each["mixed_groups"] for each in steps_by_attempt(trial)[0].values())
    others = usage["train"]["trained_tokens"] - sum(len(row["logprobs"]) for row in rows if row["group"] in mixed)
    assert idle <= others <= 3 * idle
    assert 1 <= usage["train"]["generated_tokens"] / sum(len(row["logprobs"]) for row in rows) < 1.2
    responses = read_table(stage_folder(trial, "evaluate") / "test.parquet")["logprobs"].to_pylist()
    assert usage["evaluate"]["generated_tokens"] == sum(map(len, responses))
    devices = manifest(trial, "pool")["output"]["devices"]
    assert 0.7 < usage["train"]["device_hours"] * 3600 / devices / trial["stages"]["train"]["seconds"] < 1.01
    assert usage["train"]["cost"] == pytest.approx(3 * usage["train"]["device_hours"])
    assert champion["usage"] == usage


def test_the_same_reward_reorders_no_stored_group_and_another_does(user, trial):
    same = user.succeeds("grade", "--run", "first")
    assert (same["groups"], same["reordered"], same["mean_reward"][0]) == (80, [], same["mean_reward"][1])
    assert user.succeeds("grade", "--run", "first", r"reward.pattern=\b8\b")["reordered"]
    assert trial["gaming_signs"] == []


def test_a_fork_goes_on_from_its_step_at_a_new_rate_and_its_refusal_is_explained(user, champion):
    parent = {file: file.read_bytes() for file in files_under(stage_folder(champion, "train"))}
    write_rows(user.folder / "more.jsonl", [{"question": f"say {n}", "answer": 7} for n in range(5, 58)])
    changes = ["train.optimizer.learning_rate=1e-6", "train.steps=7", "data.train.path=more.jsonl"]
    fork = user.succeeds("fork", "first", "--step", "5", *changes)
    (steps,) = steps_by_attempt(fork)
    assert {step: each["learning_rate"] for step, each in steps.items()} == {6: 1e-6, 7: 1e-6}
    assert parent == {file: file.read_bytes() for file in files_under(stage_folder(champion, "train"))}
    version = user.mlflow_client().get_model_version("model-rl", fork["verdict"]["version"])
    assert (fork["promoted"], version.tags["reprise.forked_from"]) == (False, f"run {champion['run']} at step 5")

    found = user.succeeds("compare", fork["run"])
    assert found["runs"] == [champion["run"], fork["run"]]
    assert found["changed"] == sorted(change.partition("=")[0] for change in changes)
    assert [(each["name"], each["added"], each["removed"]) for each in found["data"]] == [("train", 5, 2)]
    (paired,) = found["eval"]
    gain = fork["eval"][0]["accuracy"] - champion["eval"][0]["accuracy"]
    assert paired["won"] - paired["lost"] == round(30 * gain)
    report = Path(fork["report"]).read_text()
    assert f"From the champion's run {champion['run']}" in report and "train.optimizer.learning_rate" in report


def test_a_planted_reward_that_pays_for_one_phrase_is_caught(user):
    (user.folder / "gamed.py").write_text(GAMED)
    ended = user.reprise("run", "reward={name: 'gamed.py:reward'}", "train.steps=24", "--trial", "--name=gamed")
    assert "The reward may be gamed" in ended.out, ended.out + ended.err
    summary = json.loads(user.call("status", "gamed", "--json").out)
    climb, phrase = summary["gaming_signs"]
    assert "The reward climbed" in climb and 'the phrase "42"' in phrase
    assert "Signs of a gamed reward" in Path(summary["report"]).read_text()
