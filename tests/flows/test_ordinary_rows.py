"""Options, several right answers or none, ShareGPT, tool calls and started turns."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import PreTrainedTokenizerFast

from reprise.artifacts.data.sets.row_sets import RowSet
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import Data
from reprise.artifacts.store.workspace import Workspace
from tests.artifacts.data.sets import dataset, pairs
from tests.artifacts.data.test_supervised import THINKING, call, said
from tests.files import write_rows
from tests.flows.test_data_check import check, folder, found, usable  # noqa: F401 (a fixture)

ASKED = said("user", "What is 6 * 7?")
SERVICE = ("reward.name=http", "reward.url=http://127.0.0.1:1/")


def read(rows, *overrides):
    """As JSON Lines and as Parquet, which must agree."""
    write_rows(Path("rows.jsonl"), rows)
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), "rows.parquet")
    first, second = (check(name, *overrides) for name in ("rows.jsonl", "rows.parquet"))
    assert first.data["digest"] == second.data["digest"]
    return first


def examples(rows, *overrides):
    outcome = read(rows, *overrides)
    assert outcome.exit_code == 0
    return [(each["messages"], each["answer"]) for each in outcome.data["examples"]]


@pytest.mark.parametrize("overrides", [[], ["prompt_template={question}\n{options}"]])
def test_rows_have_any_number_of_options(overrides):
    rows = [{"question": "Q", "options": list("xyz"[:count]), "answer": "B"} for count in (3, 2)]
    assert usable(read(rows, *overrides)) == ["Q\nA. x\nB. y\nC. z", "Q\nA. x\nB. y"]


@pytest.mark.parametrize(
    ("columns", "answer", "prompt"),
    [
        ({"choices": ["x", "y"]}, 0, "Q\n0. x\n1. y"),
        ({"choices": ["x", "y"]}, 2, "Q\n1. x\n2. y"),
        ({"choices": [2, 4]}, 2, "Q\nA. 2\nB. 4"),
        ({"choices": ["0.5", "1.5"]}, 0, "Q\n0. 0.5\n1. 1.5"),
        ({"options": ["A)21", "B)22"]}, "B", "Q\nA)21\nB)22"),
        ({"options": {"A": "x", "B": "y", "C": None}}, "B", "Q\nA. x\nB. y"),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "1", "Q\n1. x\n2. y"),
        ({"options": '["x", "y"]'}, "B", "Q\nA. x\nB. y"),
        ({"options": "['x' \"y's\"\n 'z']"}, "B", "Q\nA. x\nB. y's\nC. z"),
        ({"A": "x", "B": "y", "C": ""}, "B", "Q\nA. x\nB. y"),
        ({"a": 3, "b": 4}, 7, "Q"),
        ({"question": "Q (A) x (B) y", "options": ["x", "y"]}, "B", "Q (A) x (B) y"),
        ({"question": "x or y?", "options": ["x", "y"]}, "B", "x or y?\nA. x\nB. y"),
        ({"Body": "Tom has five figs and eats two."}, 3, "Tom has five figs and eats two.\nQ"),
    ],
    ids=str,
)
def test_the_prompt_has_the_whole_problem(columns, answer, prompt):
    assert examples([{"question": "Q", "answer": answer} | columns]) == [([said("user", prompt)], str(answer))]


def test_where_numbers_start_is_not_guessed():
    rows = [{"question": "Q", "choices": ["x", "y"], "answer": 1}]
    with pytest.raises(InputError, match="from 0 or from 1"):
        read(rows)
    assert usable(read(rows, "first_option=1")) == ["Q\n1. x\n2. y"]


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": ["Köln", "Cologne"]},
        {"golden_answers": ["Köln", "Cologne"]},
        {"reward_model": {"ground_truth": {"target": ["Köln", "Cologne"]}}},
        {"answers": {"text": ["Köln", "Cologne", "Köln"], "answer_start": [1, 2, 1]}},
        {"answer": {"value": "Köln", "aliases": ["Cologne", "Köln"], "normalized_aliases": []}},
    ],
    ids=range(5),
)
def test_several_right_answers(columns):
    ((_, answer),) = examples([{"question": "Q"} | columns])
    assert json.loads(answer) == ["Köln", "Cologne"]


@pytest.mark.parametrize("overrides", [(), SERVICE, ("reward.name=mine.py:score",)])
def test_rows_need_no_answer_where_the_reward_needs_none(overrides):
    Path("mine.py").write_text("def score(response, answer, rules): return 1")
    outcome = read([{"prompt": "Rhyme.", "rules": ["short"]}], *overrides)
    (example,) = outcome.data["examples"]
    assert (outcome.exit_code, example["answer"], example["columns"]) == (0, "", {"rules": ["short"]})


def test_answers_that_are_needed_cannot_be_missing():
    Path("mine.py").write_text("def score(response, answer): return response == answer")
    for reward in ("exact", "mine.py:score"):
        with pytest.raises(InputError, match="no answer under"):
            read([{"prompt": "Rhyme.", "rules": ["short"]}], f"reward.name={reward}")
    some = [{"prompt": "A", "answer": "1"}, {"prompt": "B", "answer": None}]
    assert (read(some, *SERVICE).exit_code, read(some, *SERVICE, "answer_column=none").exit_code) == (1, 0)
    assert read(some, "answer_column=none").exit_code == 1


def test_in_a_mix_each_data_source_has_answers_as_its_reward_needs():
    def row(n, source, gold):
        return {"prompt": f"Q{n}", "data_source": source, "reward_model": {"ground_truth": gold}}

    rows = [*(row(n, "poems", "") for n in range(100)), row(100, "sums", "7"), row(101, "sums", "")]
    outcome = read(rows, "reward.parts=[{name: math, sources: [sums]}, {name: format}]")
    assert (outcome.data["usable"], found(outcome)) == (101, {"broken": (1, [102])})


@pytest.mark.parametrize(("overrides", "text"), [([], "Q"), (["prompt_template={conversations}!"], "Q!")])
def test_sharegpt_prompts(overrides, text):
    rows = [{"conversations": [{"from": "human", "value": "Q"}], "system": "S", "answer": "7"}]
    assert examples(rows, *overrides) == [([said("system", "S"), said("user", text)], "7")]


def test_a_tool_call_has_only_its_own_arguments():
    calls = [call("add", {"a": 1}), call("look", {"city": "Köln"})]
    prompts = [[ASKED, said("assistant", "", tool_calls=[each]), said("tool", "1")] for each in calls]
    assert examples([{"messages": each, "answer": "1"} for each in prompts]) == [(each, "1") for each in prompts]


@pytest.mark.parametrize(
    ("column", "last", "is_continued"),
    [
        ("prompt", said("assistant", "Let me see"), True),
        ("prompt", said("assistant", "It is 42."), False),
        ("prompt", said("assistant", ""), False),
        ("messages", said("assistant", "Let me see"), False),
        ("messages", said("assistant", "Let me see", prefix=True), True),
        ("messages", said("assistant", "Working:"), True),
    ],
    ids=str,
)
def test_a_started_turn_is_told_from_a_finished_reply(column, last, is_continued):
    expected = [ASKED, *[last | {"prefix": True}] * is_continued]
    assert examples([{column: [ASKED, last], "answer": "42"}]) == [(expected, "42")]


def stored(model, started, supervised=False):
    file = write_rows(Path("rows.jsonl"), [{"prompt": [ASKED, said("assistant", started)], "answer": "42"}])
    tokenising = DatasetTokenizer(model, Data(train={"path": str(file)}), Workspace(Path.cwd()))
    ((_, batch),) = RowSet("train", [dataset(file, supervised=supervised)]).prompts(tokenising, Path.cwd())
    return batch.to_pylist()[0], tokenising.tokenizer


@pytest.mark.integration
def test_the_model_continues_a_started_turn_and_learns_only_the_rest(smollm):
    prompt, _ = stored(smollm, "Working:")
    assert prompt["text"].endswith("6 * 7?<|im_end|>\n<|im_start|>assistant\nWorking:")
    assert prompt["started"] == "Working:"
    example, tokenizer = stored(smollm, "Working:", supervised=True)
    assert example["token_ids"] == prompt["token_ids"] and all(example["loss_mask"])
    assert tokenizer.decode(example["response_ids"], special_tokens=True) == "42<|im_end|>"


@pytest.mark.integration
@pytest.mark.parametrize(
    ("started", "end"), [("<think>\nWell,", "<think>\nWell,"), ("Working:", "<think>\n\n</think>\n\nWorking:")]
)
def test_a_started_turn_has_one_thought(smollm, started, end):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm, chat_template=THINKING)
    tokenizer.save_pretrained("model")
    assert stored(Path("model").absolute(), started)[0]["text"].endswith(f"<|im_start|>assistant\n{end}")


@pytest.mark.parametrize(
    ("text", "is_continued"),
    [
        ("6*7 = 42.\nHope that helps!", False),
        ("It is 1,000.", False),
        ("It is 1/2.", False),
        ("The city of light", False),
        ("Let me take a look", True),
        ("Let's think step by step.", True),
        ("The answer is", True),
        ("Step 1:", True),
    ],
)
def test_the_answer_does_not_decide_whether_a_turn_is_continued(text, is_continued):
    last = said("assistant", text)
    rows = [{"prompt": [ASKED, last], "answer": each} for each in ("42", "1000", "0.5", "A", "1")]
    prompts = [prompt for prompt, _ in examples(rows, "data.conflicts=keep")]
    assert prompts and all(each == [ASKED, *[last | {"prefix": True}] * is_continued] for each in prompts)


@pytest.mark.parametrize(("text", "answer"), [("It is 1,000. Here is why:", "1000"), ("Paris, because", "paris")])
def test_a_start_that_may_give_away_the_answer_needs_a_mark(text, answer):
    marks = ({}, {"prefix": True}, {"prefix": False})
    write_rows(Path("r.jsonl"), [{"prompt": [ASKED, said("assistant", text, **m)], "answer": answer} for m in marks])
    outcome = check("r.jsonl", "data.broken_rows=drop")
    assert (found(outcome)["broken"], usable(outcome)) == ((1, [1]), [text, ASKED["content"]])


@pytest.mark.parametrize(
    ("responses", "left"),
    [(["春天来了花都开了", "春风吹绿了大地"], 3), (['{"name": "a"}', '{"name": "b"}'], 3), (["正面", "负面"], 1)],
)
def test_free_responses_need_no_spaces(responses, left):
    rows = [{"prompt": "Q", "response": each} for each in responses] + [{"prompt": "Hi", "response": "Hello."}]
    assert read(rows, "algorithm.name=sft").data["usable"] == left


def prompts_of(rows, **options):
    return [prompt for prompt, _ in pairs(write_rows(Path("rows.jsonl"), rows), **options)]


PASSAGE = "Tom has five figs and eats two."


@pytest.mark.parametrize("before", [4, 120])
@pytest.mark.parametrize(
    ("empty", "filled", "options", "prompt"),
    [
        ({"context": ""}, {"context": PASSAGE}, {}, f"{PASSAGE}\nQ"),
        ({}, {"Context": PASSAGE}, {}, f"{PASSAGE}\nQ"),
        ({"options": []}, {"options": ["x", "y", None]}, {}, "Q\nA. x\nB. y"),
        ({"options": []}, {"options": ["x", "y"]}, {"prompt_template": "{question}{options}"}, "QA. x\nB. y"),
        ({"A": "", "B": ""}, {"A": "x", "B": "y"}, {}, "Q\nA. x\nB. y"),
    ],
    ids=range(5),
)
def test_a_row_has_its_passage_and_options_whatever_the_rows_before(before, empty, filled, options, prompt):
    rows = [{"question": "Q", "answer": "3"} | empty] * before + [{"question": "Q", "answer": "B"} | filled]
    assert prompts_of(rows, **options) == ["Q"] * before + [prompt]


def test_where_late_options_start_is_not_guessed():
    rows = [{"question": "Q", "options": each, "answer": 1} for each in [[]] * 120 + [["x", "y"]]]
    with pytest.raises(InputError, match="from 0 or from 1"):
        prompts_of(rows)
    assert prompts_of(rows, first_option="0")[-1] == "Q\n0. x\n1. y"


def test_an_unusual_answer_takes_no_options_away():
    rows = [{"question": "Q", "A": "x", "B": "y", "answer": each} for each in ("A", "AB", "A, B", "none")]
    assert prompts_of(rows) == ["Q\nA. x\nB. y"] * 4
