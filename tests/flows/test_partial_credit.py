"""Whole runs with a reward that never gives full marks, as a judge's may not."""

from pathlib import Path

import pytest

from tests.files import write_rows
from tests.flows.user import User

pytestmark = pytest.mark.slow
REWARDS = """
def partial(response, answer):
    return 0.75 if answer in response.split() else 0.25

def up_to_10(response, answer):
    return 3 + sum(response.encode()) % 8
"""


def test_partial_credit_reaches_the_verdict_and_another_scale_stops_the_run(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "llama")
    (user.folder / "marks.py").write_text(REWARDS)
    write_rows(user.folder / "validation.jsonl", [{"question": f"say {n}", "answer": 7} for n in range(10)])
    with user.servers():
        user.use_reward("marks.py:partial")
        overrides = ["train.steps=30", "eval.every=15", "validation.sets=[{path: validation.jsonl}]"]
        summary = user.succeeds("run", "recipe.yaml", *overrides)
        (score,) = summary["eval"]
        assert (score["metric"], score["accuracy"], summary["promoted"]) == ("score", 0.75, True)
        assert 0.25 <= score["baseline"] < 0.35 and "gain in mean score" in summary["verdict"]["reasons"][0]
        mlflow = user.mlflow_client()
        runs = mlflow.search_runs([each.experiment_id for each in mlflow.search_experiments()])
        logged = {name: value for run in runs for name, value in run.data.metrics.items()}
        assert [logged[name] for name in ("test/score", "eval/test/score", "validation/score")] == [0.75] * 3
        assert not any("accuracy" in name for name in logged)
        page = Path(summary["report"]).read_text()
        assert "eval/test/score" in page and "A higher score" in page

        user.use_reward("marks.py:up_to_10")
        refused = user.reprise("run", "recipe.yaml")
        assert refused.code and "Training has not begun, since the reward gives scores from 3 to 10" in refused.err
