"""`reprise data check`, and through it the audit that the check stage shares."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from reprise.flows.cli.data import data
from reprise.tasks.checks import data as data_checks
from tests.artifacts.data.sets import save_tokenizer
from tests.files import write_rows


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    return tmp_path


def write(name, *pairs, **more):
    write_rows(Path(name), [{"question": question, "answer": answer, **more} for question, answer in pairs])
    return name


def check(file, *overrides, model=None):
    return data(Namespace(file=file, overrides=overrides, show=True, model=model))


def found(outcome):
    """By kind: the number of rows, and the lines that are shown."""
    return {
        each["kind"]: (each["rows"], [int(place.split("line ")[1].partition(":")[0]) for place in each["places"]])
        for each in outcome.data["problems"]
    }


def usable(outcome):
    return [each["messages"][-1]["content"] for each in outcome.data["examples"]]


@pytest.mark.integration
def test_the_command_lists_broken_rows_and_fails_unless_they_may_go():
    Path("rows.csv").write_text("question,answer\nA,025\nB\nC,1\nD,\n")
    command = [sys.executable, "-c", "import sys; from reprise.flows.cli import main; sys.exit(main())", "data"]
    source = {"PYTHONPATH": str(Path(__file__).parents[2] / "src"), "REPRISE_HOME": "workspace"}
    ended = subprocess.run([*command, "check", "rows.csv", "--show", "--json"], env=source, capture_output=True)
    result = json.loads(ended.stdout)
    assert (ended.returncode, result["rows"], result["usable"]) == (1, 4, 2) and b"rows.csv, line 3" in ended.stderr
    assert result["examples"][0]["messages"] == [{"role": "user", "content": "A"}]
    assert result["examples"][0]["answer"] == "025"
    allowed = check("rows.csv", "data.broken_rows=drop")
    assert (allowed.exit_code, found(allowed)) == (0, {"broken": (2, [3, 5])})


def test_a_file_with_no_sound_row_fails_even_if_broken_rows_may_go(folder):
    Path("rows.jsonl").write_text("nonsense\n")
    outcome = check("rows.jsonl", "data.broken_rows=drop", model=str(save_tokenizer(folder / "model")))
    assert (outcome.exit_code, outcome.data["usable"], list(found(outcome))) == (1, 0, ["broken", "empty"])


def test_the_digest_is_of_prompts_and_answers_in_any_format():
    Path("other.csv").write_text("id;Problem;Label\n7;A;1\n8;B;23\n")
    files = [write("a.jsonl", ("A", 1), ("B", 23)), "other.csv", write("b.jsonl", ("A", 12), ("B", 3))]
    first, same, different = (check(each).data["digest"] for each in files)
    assert first == same != different


@pytest.mark.parametrize(
    ("overrides", "code", "left"),
    [
        ([], 0, ["A", "A", "a ?"]),
        (["data.duplicates=drop"], 0, ["A", "a ?"]),
        (["data.conflicts=keep"], 0, ["A", "B", "A", "B", "a ?"]),
        (["data.conflicts=refuse"], 1, ["A", "A", "a ?"]),
    ],
)
def test_duplicates_and_conflicts(overrides, code, left):
    outcome = check(write("rows.jsonl", ("A", "025"), ("B", 64), ("A", 25.0), ("B", 6), ("a ?", 1)), *overrides)
    repeats = (2, [3, 4]) if "B" in left else (1, [3])
    assert found(outcome) == {"conflict": (2, [2, 4]), "duplicate": repeats, "near_duplicate": (1, [5])}
    assert (outcome.exit_code, usable(outcome), outcome.data["usable"]) == (code, left, len(left))


def test_for_sft_labels_and_results_can_conflict_and_free_text_cannot():
    answers = {"A": ("spam", "ham"), "B": ("So it is.\n#### 3", "Thus.\n#### 4"), "C": ("Hello!", "Good day to you")}
    write("rows.jsonl", *((prompt, each) for prompt, own in answers.items() for each in own))
    assert usable(check("rows.jsonl", "algorithm.name=sft")) == ["C", "C"]


def test_overlap_is_found_through_the_instructions_around_a_problem():
    problems = [f"{n} sheep stand in a field, and the farmer sells {n % 3}" for n in range(12)]
    write("train.jsonl", *((f"Solve this problem step by step. {each}", 1) for each in problems[:7]))
    write("test.jsonl", *((f"{each.upper()}. Put the final answer in a box, please.", 1) for each in problems[5:]))
    assert check("train.jsonl", "eval.sets.0.path=test.jsonl", "data.overlap=refuse").exit_code == 1
    dropped = check("train.jsonl", "eval.sets.0.path=test.jsonl")
    assert (found(dropped), dropped.data["usable"], dropped.data["eval"][0]["usable"]) == (
        {"overlap": (2, [6, 7])},
        5,
        7,
    )


def test_the_reward_is_asked_once_for_each_sources_distinct_answers(monkeypatch):
    asked = []

    def refused_answers(reward, source, answers):
        asked.append((reward.name, source, sorted(answers)))
        return {"x"} if source == "verl" else set()

    monkeypatch.setattr(data_checks, "refused_answers", refused_answers)
    write("plain.jsonl", ("A", "x"))
    write("own.jsonl", ("B", 1), ("C", "x"), ("D", "x"), data_source="verl")
    outcome = check("plain.jsonl", "data.train.1.path=own.jsonl", "reward.name=exact")
    assert sorted(asked) == [("exact", "plain", ["x"]), ("exact", "verl", ["1", "x"])]
    assert found(outcome) == {"refused_answer": (2, [2, 3])}


def test_lengths_count_the_template_and_the_tools(folder):
    model = str(save_tokenizer(folder / "model"))
    write("rows.jsonl", ("1", 1), ("1 2", 1), ("1 2 3 4", 1))
    outcome = check("rows.jsonl", "data.max_prompt_tokens=6", model=model)
    assert outcome.data["tokens"] == {"min": 5, "median": 6, "p95": 8, "max": 8}
    assert (outcome.exit_code, found(outcome), usable(outcome)) == (0, {"too_long": (1, [3])}, ["1", "1 2"])
    assert check("rows.jsonl", "data.max_prompt_tokens=6", "data.too_long=refuse", model=model).exit_code == 1
    write("rows.jsonl", ("1", 1), tools=[{"name": "add"}])
    outcome = check("rows.jsonl", "data.max_prompt_tokens=6", model=model)
    assert (outcome.exit_code, list(found(outcome))) == (1, ["too_long", "empty"])


def test_a_recipe_is_checked_with_all_its_sets_and_a_file_takes_its_keys_in_short(folder):
    save_tokenizer(folder / "model")
    write("rows.jsonl", ("2", 1), body="say")
    write("test.jsonl", ("3", 1))
    recipe = "model: {path: model}\ndata: {train: {path: rows.jsonl}}\neval: {sets: [{path: 't*.jsonl', name: all}]}"
    Path("recipe.yaml").write_text(recipe)
    outcome = check("recipe.yaml")
    assert outcome.data["examples"][0]["text"] == "<s> <user> 2 <end> <assistant>"
    assert (outcome.data["eval"][0]["name"], list(found(outcome))) == ("all", [])
    assert usable(check("rows.jsonl", "prompt_template={body} {question}")) == ["say 2"]


def test_labels_are_counted_and_one_that_training_lacks_is_named():
    write("train.jsonl", *((f"a {n}", "xy"[n % 2]) for n in range(9)))
    write("test.jsonl", *((f"b {n}", "Xz"[n % 2]) for n in range(4)))
    outcome = check("train.jsonl", "eval.sets.0.path=test.jsonl", "reward.name=exact")
    assert (outcome.data["labels"], outcome.data["eval"][0]["labels"]) == ({"x": 5, "y": 4}, {"X": 2, "z": 2})
    assert found(outcome) == {"missing_label": (2, [2, 4])}


def test_validation_rows_are_in_no_other_set():
    for name, prompts in {"train": "ABC", "validation": "CDE", "test": "EF"}.items():
        write(f"{name}.jsonl", *((each, 1) for each in prompts))
    outcome = check("train.jsonl", "eval.sets.0.path=test.jsonl", "validation.sets.0.path=validation.jsonl")
    assert (usable(outcome), outcome.data["validation"][0]["usable"], outcome.exit_code) == (["A", "B"], 2, 0)


def test_each_phase_is_checked_and_sft_shows_what_carries_loss(folder):
    save_tokenizer(folder / "model")
    write("rows.jsonl", ("1", "say 2"), ("2", "3 4 5"))
    write("test.jsonl", ("3", 4))
    Path("recipe.yaml").write_text(
        "model: {path: model}\ndata: {train: {path: rows.jsonl}, max_response_tokens: 3}\n"
        "eval: {sets: [{path: test.jsonl}]}\nphases: [{name: sft, algorithm: {name: sft}}, {name: rl}]"
    )
    result = check("recipe.yaml").data
    sft, rl = result["phases"]
    assert (sft["phase"], sft["usable"], sft["longest_example"], rl["usable"], result["usable"]) == ("sft", 1, 8, 2, 2)
    assert [each["kind"] for each in sft["problems"]] == ["too_long"]
    assert sft["examples"][0]["response"] == [{"text": "say 2 <end>", "loss": True}]
