"""A sweep's plan and search, and a whole sweep that is killed on the way."""

import math
import re
from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.sweeps import Axis, Sweep, SweepPlan, Trial
from reprise.flows.recipe_files import read_recipe
from reprise.flows.sweeps import plans
from reprise.flows.sweeps.search import is_poor, next_values
from tests.flows.records import steps_by_attempt
from tests.flows.user import User
from tests.watching import eventually

RATE = "train.optimizer.learning_rate"


@pytest.fixture
def plan(monkeypatch, tmp_path):
    monkeypatch.setattr(plans, "preflight", lambda _: None)  # it needs a model
    (tmp_path / "recipe.yaml").write_text(
        "{model: {path: a/b}, data: {train: {path: t.jsonl}}, eval: {sets: [{path: e.jsonl}]}, "
        "validation: {sets: [{path: v.jsonl}]}}"
    )

    def plan(*over, seeds=(), trials=None, overrides=()):
        return plans.plan_sweep(read_recipe("recipe.yaml", overrides, tmp_path), over, seeds, trials, True, tmp_path)

    return plan


def all_trials(plan, score=lambda _: 0.0):
    sweep = Sweep(plan=plan)
    while values := next_values(sweep):
        sweep.trials.append(Trial(values=values, state="completed", scores=[score(values)]))
        sweep = Sweep.model_validate_json(sweep.model_dump_json())  # as after a kill
    return [trial.values for trial in sweep.trials]


def test_a_grid_is_tried_whole_and_a_part_of_it_without_repeats(plan):
    over = f"{RATE}=1e-6, 2e-6", 'rollout.stop="[a, b]",[c],[d]'
    whole = [tuple(each.values()) for each in all_trials(plan(*over, trials=99))]
    assert whole == [(rate, stop) for rate in ("1e-6", "2e-6") for stop in ("[a, b]", "[c]", "[d]")]
    part = [tuple(each.values()) for each in all_trials(plan(*over, trials=5))]
    assert len(set(part)) == 5 and set(part) < set(whole)


def test_ranges_are_searched_towards_the_best_and_alike_every_time(plan):
    def distance(values):
        return abs(math.log10(float(values[RATE])) + 5)

    ranged = plan(f"{RATE}=1e-8:1e-2:log", "rollout.samples=4:16", trials=20)
    tried = all_trials(ranged, lambda values: -distance(values))
    assert tried == all_trials(ranged, lambda values: -distance(values))
    assert all(1e-8 <= float(each[RATE]) <= 1e-2 and 4 <= int(each["rollout.samples"]) <= 16 for each in tried)
    misled = all_trials(ranged, distance)
    assert tried[:5] == misled[:5] and sum(map(distance, tried[5:])) < sum(map(distance, misled[5:]))


def test_a_narrow_range_has_values_of_its_own(plan):
    assert len(all_trials(plan("rollout.temperature=0.999:0.9999"))) == 10


@pytest.mark.parametrize(
    ("curve", "completed", "expected"),
    [
        ({2: 0.1, 4: 0.2}, 2, True),
        ({2: 0.1, 4: 0.5}, 2, False),
        ({2: 0.5, 4: 0.1}, 2, False),
        ({2: 0.0}, 2, False),
        ({2: 0.1, 4: 0.2}, 1, False),
    ],
)
def test_a_trial_stops_once_its_best_is_below_the_median(curve, completed, expected):
    plan = SweepPlan(axes=[Axis(key="a", values=("1", "2", "3"))], seeds=[0], trials=3, directory="")
    curves = [{2: 0.2, 4: 0.3}, {2: 0.3, 4: 0.5}][:completed]
    trials = [Trial(values={"a": "1"}, state="completed", scores=[each[4]], curve=each) for each in curves]
    assert is_poor(Sweep(plan=plan, trials=trials), curve) == expected
    assert not is_poor(Sweep(plan=plan.model_copy(update={"stops_early": False}), trials=trials), curve)


@pytest.mark.parametrize(
    ("over", "options", "message"),
    [
        ([], {}, "nothing to sweep"),
        ([f"{RATE}=1e-6"], {}, "no list and no range"),
        ([f"{RATE}=0:1:log"], {}, "above 0 for `log`"),
        ([f"{RATE}=1e-6,0.000001"], {}, "give the same run"),
        ([f"{RATE}=1e-6,fast"], {}, RATE),
        (["train.learning=1,2"], {}, "train.learning"),
        (["rollout.samples=2.0:8.5"], {}, "rollout.samples"),
        (["seed=1,2"], {}, "Give --seeds"),
        (["eval.max_new_tokens=8,16"], {}, "cannot be swept"),
        (["validation={sets: [{path: v.jsonl}]},{sets: [{path: e.jsonl}]}"], {}, "other validation sets"),
        (["algorithm.name=grpo,sft"], {}, "a loss for some trials"),
        ([f"{RATE}=1e-6,2e-6"], {"seeds": [1, 1]}, "seed is given twice"),
        ([f"{RATE}=1e-6,2e-6"], {"trials": 0}, "from 1 to 1000"),
        ([f"{RATE}=1e-6,2e-6"], {"overrides": ["validation.sets=[]"]}, "Set `validation.sets`"),
    ],
)
def test_refuses(plan, over, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(*over, **options)


@pytest.mark.slow
def test_a_killed_sweep_goes_on_shares_what_is_equal_and_only_its_winner_meets_the_gate(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "qwen3")
    user.use_phases()
    command = ["sweep", f"--over=phases.1.{RATE}=0.001,0.0007,1e-9", "phases.1.validation.every=4", "--name=rates"]
    with user.servers():
        first = user.start("reprise", *command)
        first.wait_for("trial-2-seed-0 is run")
        eventually(lambda: first.err.read_text().count("step 2/20") == 2)
        first.process.kill()
        first.wait()
        ended = user.reprise(*command, "--json")
        assert ended.code == 0, ended.err
        sweep, trials = ended.json, user.succeeds("runs", "--sweep=rates")["runs"][::-1]
        assert [each["run"] for each in user.succeeds("runs")["runs"]] == [sweep["run"]]
        assert "resuming run" in ended.err and "trial-1-" not in ended.err and ended.err.count("pool      done") == 1

        assert [each["state"] for each in sweep["sweep"]["trials"]] == ["completed", "completed", "stopped"]
        assert [each["state"] for each in trials] == ["completed", "completed", "skipped"]
        assert max(steps_by_attempt(trials[2])[0]) < 20
        assert sum("train.sft" in each["usage"] for each in trials) == 1
        assert not any("pool" in each["usage"] for each in trials)

        winner = sweep["sweep"]["winner"]
        assert [each["run"] for each in trials if Path(each["dir"], "evaluate").exists()] == [winner]
        mlflow = user.mlflow_client()
        (version,) = mlflow.search_model_versions()
        assert (version.tags["reprise.run"], sweep["promoted"]) == (winner, True)
        parent = mlflow.get_run(version.run_id).data.tags["mlflow.parentRunId"]
        under = mlflow.search_runs(
            [mlflow.get_run(parent).info.experiment_id], f"tags.`mlflow.parentRunId` = '{parent}'"
        )
        assert {each["name"] for each in trials} <= {each.info.run_name for each in under}
