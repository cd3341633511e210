"""Rows of coding problems: their tests become the gold, and their prompts say what the tests call."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.recipe.sections.data import Source
from tests.files import write_rows

MBPP = {
    "text": "Write a function to sum two numbers.",
    "code": "def sum(a, b):\r\n  return a + b",
    "test_imports": ["import math"],
    "test_list": ["assert sum(1, 2) == 3", "assert math.isclose(sum(2, 2), abs(-4))"],
}
HUMAN_EVAL = {
    "prompt": 'def one():\n    """Gives 1."""\n',
    "canonical_solution": "    return 1\n",
    "test": "def check(candidate):\n    assert candidate() == 1  #### sure",
    "entry_point": "one",
}
SIDES = {"inputs": ["1\n", "2\n"], "outputs": ["2", "4"]}


@pytest.fixture
def read(tmp_path):
    def read(*rows, supervised=False, needs=lambda _: "tests", **keys):
        source = Source(path=str(write_rows(tmp_path / "rows.jsonl", rows)), **keys)
        return read_dataset(source, supervised=supervised, needs_gold=needs)

    return read


def first(dataset):
    row = next(dataset.batches()).to_pylist()[0]
    return json.loads(row["messages"])[-1]["content"], json.loads(row["answer"])


@pytest.mark.parametrize(
    "tests",
    [
        {"input_output": json.dumps(SIDES)},
        {"input_output": {"inputs": [["1", ""], ["2", ""]], "outputs": [[2], [4]]}},
        {"reward_model": {"style": "rule", "ground_truth": json.dumps(SIDES)}},
        {"public_tests": {"input": ["1\n"], "output": ["2"]}, "private_tests": {"input": ["2\n"], "output": ["4"]}},
        {"tests": json.dumps([{"input": "1\n", "output": "2"}, {"input": "2\n", "output": "4"}])},
        {"test": [{"input": {"stdin": f"{n}\n"}, "output": {"stdout": str(2 * n)}} for n in (1, 2)]},
        SIDES,
    ],
)
def test_forms_of_pairs(read, tests):
    assert first(read({"description": "Double it.", **tests})) == (
        "Double it.",
        {"pairs": [["1\n", "2"], ["2\n", "4"]]},
    )


def test_calls_as_verl_writes_them_get_their_starter_code(read):
    tests = {"fn_name": "add", "inputs": ['[1]\n"a"'], "outputs": ["[2]"]}
    prompt, gold = first(read({"question": "Add.", "input_output": tests, "starter_code": "def add(a, b):"}))
    assert gold == {"function": "add", "calls": [[[[1], "a"], [[2]]]]}
    assert prompt == "Add.\n\nStart from this code:\n```python\ndef add(a, b):\n```"


def test_mbpps_prompt_names_the_function_and_shows_one_test_alone(read, tmp_path):
    pq.write_table(pa.Table.from_pylist([MBPP]), tmp_path / "rows.parquet")
    for dataset in (
        read(MBPP),
        read_dataset(Source(path=str(tmp_path / "rows.parquet")), needs_gold=lambda _: "tests"),
    ):
        prompt, gold = first(dataset)
        assert (
            prompt == f"{MBPP['text']}\n\nYour code must define `sum`, and pass tests such as:\nassert sum(1, 2) == 3"
        )
        assert gold["names"] == ["sum"]
    assert "assert" not in first(read(MBPP | {"test_list": MBPP["test_list"][:1]}))[0]


def test_sft_learns_the_whole_function(read):
    dataset = read(HUMAN_EVAL, supervised=True)
    (row,) = next(dataset.batches()).to_pylist()
    assert json.loads(row["reply"])[0]["content"] == f"```python\n{HUMAN_EVAL['prompt']}    return 1\n```"


def test_a_mix_has_tests_only_where_the_code_reward_grades(read):
    rows = [
        {"prompt": name, "data_source": name, "reward_model": {"ground_truth": gold}}
        for name, gold in (("gsm8k", "#### 7"), ("taco", json.dumps(SIDES)))
    ]
    answers = read(*rows, needs=lambda name: "tests" if name == "taco" else True).summary["answer"].to_pylist()
    assert answers[0] == "7" and "pairs" in json.loads(answers[1])


def test_another_reward_gets_the_rows_as_they_are(read):
    dataset = read(HUMAN_EVAL, needs=lambda _: False)
    (row,) = next(dataset.batches()).to_pylist()
    assert (row["answer"], json.loads(row["columns"])["test"], dataset.unused) == ("", HUMAN_EVAL["test"], {})


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"test": " "}, "it has no tests"),
        ({"test": "assert f( =="}, "not valid Python"),
        ({"test": "print(f())"}, "run no `assert`"),
        ({"test": "def verify():\n    assert f()"}, "run no `assert`"),
        ({"test": "assert 1 + 1 == 2"}, "call no function"),
        ({"test": "def check(candidate):\n    assert candidate()"}, "no `entry_point`"),
        ({"test": "def test_f(tmp_path):\n    assert f()"}, "needs pytest"),
        ({"test": "assert g() == 1", "code": "def f(): return 1"}, "use `g`, which neither"),
        ({"test": {"inputs": [], "outputs": []}}, "it has no tests"),
        ({"test": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"test": {"inputs": ["1"], "outputs": ["\n"]}}, "all empty"),
        ({"test": {"inputs": [[[1]]], "outputs": [1]}}, "no `fn_name`"),
        ({"test": [1, 2]}, "neither Python code nor"),
    ],
)
def test_a_row_with_unusable_tests_is_broken(read, row, problem):
    dataset = read({"question": "Write f.", "test": "assert f()"}, {"question": "Write it.", **row})
    assert dataset.broken == 1 and "line 2" in dataset.first_broken[0] and problem in dataset.first_broken[0]
