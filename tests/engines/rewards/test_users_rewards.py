"""What is known of a service or a function without calling it, and what is said when it fails."""

import pytest

from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.identity import reward_identity
from reprise.engines.rewards.registry import needs_gold
from reprise.tasks.base.user_functions import UserFunctions

SERVICE = {"name": "http", "url": "http://127.0.0.1:1/score"}


@pytest.mark.parametrize(
    ("source", "needs"),
    [
        ("def score(response, answer): return response == answer", True),
        ("def score(said, gold): return said == gold", True),
        ("async def score(data_source, solution_str, ground_truth, extra_info=None): return ground_truth", True),
        ("def score(response, answer): return len(response)", False),
        ("def score(response, columns): return columns['tests']", False),
        ("def score(prompt, said, gold): return prompt == said", False),
    ],
)
def test_a_function_needs_a_gold_if_it_reads_it(tmp_path, source, needs):
    (tmp_path / "mine.py").write_text(source)
    assert needs_gold(Reward(name=f"{tmp_path}/mine.py:score"), "any") == needs


def test_a_source_needs_a_gold_if_one_of_its_parts_does():
    reward = Reward(parts=[{"name": "math", "sources": ["sums"]}, {"name": "format"}, SERVICE])
    assert [needs_gold(reward, source) for source in ("sums", "essays")] == [True, False]


def test_a_service_or_an_installed_function_is_known_by_its_version_or_not_at_all(tmp_path):
    (tmp_path / "mine.py").write_text("def score(response, answer): return 1")

    def is_unversioned(**reward):
        rows = {"path": "rows.jsonl"}
        recipe = Recipe(model={"path": "model"}, data={"train": rows}, eval={"sets": [rows]}, reward=reward)
        return UserFunctions(recipe).has_unversioned_reward

    assert is_unversioned(**SERVICE) and is_unversioned(name="installed:score")
    assert is_unversioned(**SERVICE | {"name": "judge", "rubric": "Be fair."})
    assert is_unversioned(**SERVICE | {"name": "reward_model", "model": "a/b"})
    assert is_unversioned(parts=[{"name": "math"}, SERVICE])
    assert not is_unversioned(**SERVICE, version="a") and not is_unversioned(name=f"{tmp_path}/mine.py:score")
    assert reward_identity(Reward(**SERVICE, version="a")) != reward_identity(Reward(**SERVICE, version="b"))


def test_a_long_error_keeps_its_two_ends(tmp_path, capsys):
    (tmp_path / "wordy.py").write_text("def score(response, answer): raise ValueError(f'first {response} last')")
    error = CompositeReward(Reward(name=f"{tmp_path}/wordy.py:score")).grade(Submission("word\n" * 200_000, "")).error
    assert len(error) < 600 and "ValueError: first" in error and error.endswith("last (wordy.py, line 1)")
    assert len(log := capsys.readouterr().err) < 4000 and "characters left out" in log and "wordy.py" in log


def test_verls_function_gets_a_record_as_a_record(tmp_path):
    (tmp_path / "search.py").write_text("def score(solution_str, ground_truth): return len(ground_truth['target'])")
    row = Submission("", '["a", "b"]', columns='{"reward_model": {"ground_truth": {"target": ["a", "b"]}}}')
    assert CompositeReward(Reward(name=f"{tmp_path}/search.py:score")).grade(row).reward == 2
