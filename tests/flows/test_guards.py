"""Guard sets over several weeks, on real engines."""

import pytest

from reprise.artifacts.files.documents import read_table
from tests.files import write_rows
from tests.flows.records import stage_folder
from tests.flows.user import User

pytestmark = pytest.mark.slow
SETTINGS = [
    "train.steps=2",
    "model.start_from=champion",
    "promote.min_gain=-1",
    "eval.sets.1={path: guard.jsonl, max_drop: 1}",
]


def test_the_base_model_and_the_first_champion_are_scored_on_a_guard_set_again_when_it_has_grown(tmp_path, tiny_models):
    user = User(tmp_path, tiny_models / "qwen3")

    def week(guard_rows):
        write_rows(user.folder / "guard.jsonl", [{"question": f"say {n}", "answer": 7} for n in range(guard_rows)])
        return user.succeeds("run", "recipe.yaml", *SETTINGS)

    user.succeeds("up")
    try:
        first, second, third = week(5), week(5), week(8)
    finally:
        user.reprise("down")
    assert all(each["promoted"] for each in (first, second, third))
    assert "reference" not in second["stages"] and "from the base model" in second["verdict"]["reasons"][-1]
    assert "from the reference (version 1)" in third["verdict"]["reasons"][-2]
    responses = list(stage_folder(third, "reference").parent.glob("*/guard.parquet"))
    assert [len(read_table(each)) for each in responses] == [8, 8]
    assert not list(stage_folder(third, "reference").parent.glob("*/test.parquet"))
