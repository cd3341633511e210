"""`reprise grade`, as a user runs it."""

import pytest

from reprise.flows.cli import _execute
from tests.files import write_rows

pytestmark = pytest.mark.integration  # each command starts grader processes


@pytest.fixture
def grade(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))

    def grade(rows, *arguments):
        write_rows(tmp_path / "rows.jsonl", rows)
        outcome = _execute(["grade", "rows.jsonl", "--json", *arguments])
        return outcome.exit_code, outcome.data

    return grade


def test_scores_rows_in_their_order(grade, tmp_path):
    (tmp_path / "fractions.py").write_text("raise SystemExit('a file of mine shadows a module')")
    rows = [
        {"Response": r"\boxed{25}", "Answer": "025"},
        {"response": "It is 0.50", "answer": 0},
        {"response": None, "answer": 0},
        {"prompt": "Count.<think>", "response": "7", "answer": 7},
        {"response": [{"role": "assistant", "content": "7"}], "reward_model": {"ground_truth": "7"}},
        {"response": "5", "reward_model": '{"ground_truth": "5"}'},
        {"response": "18", "Ground Truth": "9 * 2 = 18\nA: 18"},
    ]
    code, result = grade(rows)
    assert (code, result["rows"], result["correct"], result["scores"]) == (0, 7, 4, [1, 0, 0, 0, 1, 1, 1])
    assert result["final_answers"] == ["25", "1/2", None, None, "7", "5", "18"]


def test_a_verl_function_gets_its_columns_and_a_failure_is_no_zero(grade, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': len(extra_info[data_source]), 'acc': solution_str == ground_truth}\n"
    )
    rows = [
        {"response": "a", "answer": "b", "data_source": each, "extra_info": {"quiz": "abc"}} for each in ("quiz", "x")
    ]
    code, result = grade(rows, "--reward", "mine.py:compute_score")
    assert (code, result["correct"], result["failed"], result["scores"]) == (1, 0, 1, [3, None])
    assert "line 2: The reward raised KeyError" in result["problems"][0]


def test_takes_a_sum_from_a_recipe(grade, tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "extends: demo\nreward: {parts: [{name: exact}, {name: format, weight: 0.5}]}"
    )
    rows = [{"response": response, "answer": "7"} for response in ("7", "Answer: 8")]
    _, result = grade(rows, "--recipe", "recipe.yaml", "reward.parts.0.weight=0.25")
    assert (result["scores"], result["right"]) == ([0.25, 0.5], [True, False])


def test_a_reward_that_needs_no_answer_takes_rows_without_one_and_sees_what_was_cut_off(grade):
    rows = [{"response": "Answer: 1", "cut_off": each} for each in (False, True)]
    assert grade(rows, "--reward", "format")[1]["scores"] == [1, 0]


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        ({"response": "7", "target": "7", "label": "1"}, [], "could each be the answer. Call its column `answer`"),
        ({"text": "7", "answer": "7"}, [], "line 1: the row has no `response`. Its columns are: text, answer"),
        ({"response": "7", "answer": "7"}, ["--reward", "not_installed:score"], "No module named 'not_installed'"),
        ({"response": "7", "answer": "7"}, ["reward.parts=[{name: math, sources: [a]}]"], "data source `rows`"),
    ],
)
def test_bad_input(grade, row, arguments, message):
    code, result = grade([row], *arguments)
    assert (code, message in result["error"]) == (2, True), result


def test_an_answer_that_no_response_could_match_is_no_zero(grade):
    code, result = grade(
        [{"response": "B", "answer": each} for each in ("B", "C", "Paris")], "--reward", "multiple_choice"
    )
    assert (code, result["scores"]) == (1, [1, 0, None])
    assert "line 3: The reward accepts no response for the answer `Paris`" in result["problems"][0]


def test_code_is_graded_by_the_rows_own_columns(grade):
    row = {"prompt": "def one():\n", "entry_point": "one", "test": "def check(f):\n    assert f() == 1"}
    assert grade([row | {"response": f"    return {n}"} for n in (1, 2)], "--reward", "code")[1]["scores"] == [1, 0]
    code, result = grade([row | {"response": "", "test": None}], "--reward", "code")
    assert code == 2 and "line 1: it has no tests" in result["error"]
