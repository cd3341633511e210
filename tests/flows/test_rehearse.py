"""Whole rehearsals, with the real engines and servers, of a recipe for NPUs whose model has no weights."""

from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from reprise.artifacts.formats.events import EventLog
from reprise.engines.system.processes import end_processes
from tests.descriptions import describe
from tests.flows.records import stage_folder
from tests.flows.user import User
from tests.tasks.test_shipped_recipes import MODELS
from tests.watching import descendants, eventually
from tests.webhook import webhook

pytestmark = pytest.mark.integration
REHEARSE = ["rehearse", "recipe.yaml", "pool.accelerator=npu", "train.offload_optimizer=true"]


@pytest.fixture
def user(tmp_path):
    yield User(tmp_path, describe(tmp_path / "described", MODELS["qwen3-4b-dapo"]))
    end_processes(psutil.Process().children(), patience=20)


@pytest.mark.parametrize("pipeline", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_tiny_model_that_earns_nothing_is_trained_killed_resumed_exported_and_not_promoted(user, pipeline):
    (user.folder / "mine.py").write_text("def score(response, answer):\n    return 0\n")
    user.use_reward("mine.py:score")
    options = [
        "algorithm.name=dapo",
        "algorithm.kl.coefficient=0.01",
        f"train.parallel.pipeline={pipeline}",
        "promote.min_gain=-1",
    ]
    with webhook() as hook:
        run = user.succeeds(*REHEARSE, *options, REPRISE_WEBHOOK_URL=hook.url, MLFLOW_TRACKING_URI=hook.url)

    assert {stage["state"] for stage in run["stages"].values()} == {"completed"}
    assert (run["promoted"], hook.received) == (False, [])
    assert {each.name for each in user.workspace.iterdir()} == {"images", "rehearsals"}
    train = stage_folder(run, "train")
    killed, resumed = (EventLog(log).read_new() for log in sorted(train.glob("logs/attempt-*/events.jsonl")))
    steps = [[event for event in events if "grad_norm" in event.values] for events in (killed, resumed)]
    assert [[event.step for event in each] for each in steps] == [[1], [2, 3]]
    assert all(event.values["grad_norm"] > 0 for each in steps for event in each)
    assert (killed[-1].kind, resumed[-1].kind) == ("progress", "result")
    assert set(pq.read_table(train / "rollouts")["reward"].to_pylist()) == {0, 1}
    assert Path(run["model"], "config.json").is_file()

    proved, not_proved = "\n".join(run["proved"]), "\n".join(run["not_proved"])
    assert ("megatron (pipeline 2)" in proved) == (pipeline == 2)
    for line in ("Dynamic sampling", "The reference model", "Resume:", "Export:"):
        assert line in proved
    for line in ("The real weights", "The `npu` devices", "That the reward accepts a right answer"):
        assert line in not_proved
    assert user.call("status", run["run"], "--json").json["proved"] == run["proved"]
    assert user.call("status", "--json").json["runs"] == []
    eventually(lambda: not descendants(), seconds=30)


@pytest.mark.slow
def test_each_phase_is_trained_killed_resumed_validated_and_exported(user):
    phases = "phases=[{name: sft, algorithm: {name: sft}, train: {epochs: 2}}, {name: rl}]"
    run = user.succeeds(*REHEARSE, phases, "validation.sets=[{path: train.jsonl, share: 0.2}]")

    assert {run["stages"][name]["state"] for name in ("train.sft", "convert.sft", "train", "convert")} == {"completed"}
    proved = "\n".join(run["proved"])
    for line in ("Training:", "Validation:", "Resume:", "Export:", "Evaluation:"):
        assert f"Phase `sft`. {line}" in proved and f"Phase `rl`. {line}" in proved
    for line in ("Generation:", "Weight sync:"):
        assert f"Phase `sft`. {line}" not in proved and f"Phase `rl`. {line}" in proved


@pytest.mark.slow
def test_a_reward_that_raises_ends_it_before_any_engine_starts(user):
    (user.folder / "mine.py").write_text("def score(response, answer):\n    return float(response)\n")
    user.use_reward("mine.py:score")

    ended = user.reprise(*REHEARSE)

    assert ended.code == 2
    assert "raised ValueError" in ended.err
    assert "(mine.py, line 2)" in ended.err
    assert "The stages that did not complete: check, pool, train, convert, evaluate, promote." in ended.out
