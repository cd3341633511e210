"""No row is both trained on and held out, and a held-out set loses none."""

from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from tests.files import write_rows
from tests.flows.test_data_check import check, folder, found, usable, write  # noqa: F401 (a fixture)

EVALUATED = "eval.sets.0.path=test.jsonl"


def test_a_folder_with_one_split_needs_a_share():
    Path("data").mkdir()
    write("data/rows.jsonl", *((f"Q{n}", n) for n in range(100)))
    whole = check("data", "eval.sets.0.path=data")
    assert (whole.exit_code, whole.data["usable"]) == (1, 0) and "Give that set a `share`" in whole.data["error"]
    for part in ("share=0.2", "limit=20"):
        parted = check("data", "eval.sets.0.path=data", f"eval.sets.0.{part}").data
        assert parted["usable"] + parted["eval"][0]["usable"] == 100 > parted["usable"] > 50


def test_rows_of_one_file_overlap_whatever_is_made_of_them():
    write("train.jsonl", ("A", 1), other="x")
    write("test.jsonl", ("B", 2), other="y")
    assert usable(check("t*.jsonl", "prompt_template={other}: {question}", EVALUATED)) == ["x: A"]


@pytest.mark.parametrize(
    ("trained", "asked", "overrides"),
    [
        ("2 + 2", "2+2?", ["prompt_template=Solve {question} now"]),
        ("2 + 2", "2+2?", ["eval.sets.0.prompt_template=Q: {question}"]),
        ("小明有\uff13个苹果\uff0c吃了一个。", "小明有3个苹果, 吃了一个", []),
        ("caf\xe9", "cafe\u0301", []),
        ([{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": "So:"}], "2 + 2", []),
    ],
)
def test_a_problem_in_another_form_is_left_out(trained, asked, overrides):
    write("train.jsonl", (trained, 4), ("other", 1))
    write("test.jsonl", (asked, 4))
    outcome = check("train.jsonl", EVALUATED, *overrides)
    assert (found(outcome), outcome.data["usable"]) == ({"overlap": (1, [1])}, 1)


def test_a_conversation_whose_earlier_reply_answers_a_held_out_question_is_left_out():
    def chat(*texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    write_rows(Path("train.jsonl"), [chat("A", "1", "B", "2"), chat("C", "3", "D", "4")])
    write("test.jsonl", ("A", 1))
    assert usable(check("train.jsonl", EVALUATED, "algorithm.name=sft")) == ["D"]


def test_episodes_with_one_prompt_are_told_apart_by_their_other_columns():
    def checked(prompt, *overrides):
        for name, numbers in {"train": range(50), "test": range(45, 60)}.items():
            rows = [{"prompt": prompt.format(n), "word": f"w{n}", "level": 1} for n in numbers]
            write_rows(Path(f"{name}.jsonl"), [row | {"from": name} if "{" in prompt else row for row in rows])
        result = check("train.jsonl", "rollout.episode=game:play", "reward.name=format", *overrides).data
        return result["usable"], result["eval"][0]["usable"]

    assert checked("Guess the word.", EVALUATED) == checked("Guess word {}.", EVALUATED) == (45, 15)
    trained, evaluated = checked("Guess the word.", "eval.sets.0={path: train.jsonl, share: 0.3}")
    assert trained + evaluated == 50 and 5 < evaluated < 25
    assert checked("Guess the word.", EVALUATED, "eval.sets.0.limit=4")[1] == 4


def test_overlap_cannot_be_kept():
    with pytest.raises(InputError, match="has been removed"):
        check(write("train.jsonl", ("A", 1)), "data.overlap=keep")


@pytest.mark.parametrize("use", ["eval", "validation"])
def test_settings_for_training_take_no_held_out_row(use):
    write("train.jsonl", ("A", 1))
    held_out = f"{use}.sets.0.path={write('test.jsonl', ('B', 1), ('B', 1), ('B', 2))}"
    outcome = check("train.jsonl", held_out, "data.duplicates=drop", "data.conflicts=refuse")
    assert (outcome.exit_code, outcome.data[use][0]["usable"]) == (0, 3)
    write("test.jsonl", ("B", 1), ("C", None))
    outcome = check("train.jsonl", held_out, "data.broken_rows=drop")
    assert (outcome.exit_code, found(outcome)) == (1, {"broken": (1, [2])})


def invoices(name, numbers, sharegpt=False):
    def row(n):
        if sharegpt:
            turns = [{"from": "human", "value": "The total?"}, {"from": "gpt", "value": str(7 * n)}]
            return {"system": f"Invoice {n}", "conversations": turns}
        prompt = [{"role": "system", "content": f"Invoice {n}"}, {"role": "user", "content": "The total?"}]
        return {"prompt": prompt, "answer": 7 * n}

    write_rows(Path(name), list(map(row, numbers)))
    return name


@pytest.mark.parametrize("sharegpt", [False, True])
def test_a_problem_in_the_system_message_is_told_from_others(sharegpt):
    invoices("train.jsonl", range(50), sharegpt)
    for numbers in (range(49, 60), [49]):
        invoices("test.jsonl", numbers, sharegpt)
        assert found(check("train.jsonl", EVALUATED)) == {"overlap": (1, [50])}
    parted = check("train.jsonl", "eval.sets.0={path: train.jsonl, share: 0.3}").data
    assert parted["usable"] + parted["eval"][0]["usable"] == 50 and 25 < parted["usable"] < 45


def test_other_system_messages_neither_hide_overlap_nor_move_a_row():
    def rows(name, *systems):
        asked = [(n, [{"role": "system", "content": each}]) for n in range(30) for each in systems]
        return write(name, *(([*system, {"role": "user", "content": f"Q{n}"}], n) for n, system in asked))

    def trained(name):
        return check(name, f"eval.sets.0={{path: {name}, share: 0.5}}").data["usable"]

    rows("test.jsonl", "Be exact.")
    assert check(rows("train.jsonl", "Be kind.", "Be brief."), EVALUATED).data["usable"] == 0
    assert trained("train.jsonl") == 2 * trained(write("plain.jsonl", *((f"Q{n}", n) for n in range(30))))


def test_other_numbers_are_other_problems():
    others = ["1.5 + 2.5", "15 + .25", "15! + 25", "1, 5 + 25"]
    write("train.jsonl", *((each, 1) for each in [*others, "15+25.", "1,000 + f(1,2)"]))
    write("test.jsonl", ("15 + 25?", 40), ("1000 + f(1, 2)", 1))
    assert usable(check("train.jsonl", EVALUATED)) == others
