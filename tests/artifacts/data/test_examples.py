"""From columns to prompts and answers."""

import datetime
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reprise.artifacts.data.readers import word_problems
from reprise.artifacts.errors import InputError
from tests.artifacts.data.sets import dataset, examples, pairs
from tests.files import write_rows

ASKED = [{"role": "user", "content": "Q"}]
STORY = {"Body": "Tom has five apples and eats two.", "Question": "How many?", "Answer": 3, "Type": "Subtraction"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ('{"input": "Q", "target": 1.50, "idx": 0}', "1.50"),
        ('{"question": "Q", "answer": "So 3 * 400 = <<3*400=1200>>1200\\n#### 1,200"}', "1,200"),
        ('{"question": "Q", "ground_truth": "So it is 9.\\nA: 9"}', "9"),
        ('{"question": "Q", "answer": "#### Steps\\nRead."}', "#### Steps\nRead."),
        ('{"question": "Q", "answer": [1.50, "é"]}', '["1.50", "é"]'),
        ('{"question": "Q", "answer": "[1, 2]"}', "[1, 2]"),
        ('{"question": "Q", "answer": {"b": 1, "a": null}}', '{"b": 1, "a": null}'),
        ('{"prompt": "Q", "completion": "So.\\n#### 3"}', "3"),
        ('{"id": 1, "text": "Q", "category": "x", "day": 3}', "x"),
        ('{"Problem": "Q", " Label": 0}', "0"),
        ('{"QUERY": "Q", "Final Answer": ["x"]}', "x"),
        ('{"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "1/2"}}', "1/2"),
        ('{"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "label": true}', "true"),
        (r'{"problem": "Q", "solution": "\\boxed{1} is wrong: $\\boxed{\\frac{1}{\\{2}}$."}', r"\frac{1}{\{2}"),
        (r'{"problem": "Q", "solution": "So $\\boxed 2$."}', "2"),
        (r'{"problem": "Q", "solution": "\\boxed{25}", "answer": "025"}', "025"),
    ],
)
def test_knows_the_usual_columns(file, line, answer):
    file.write_text(line)
    assert pairs(file) == [("Q", answer)]


MESSAGES = [(f"my card number {n} does not work", ("question", "fraud")[n > 5]) for n in range(9)]


@pytest.mark.parametrize("names", [("text", "intent"), ("message", "team"), ("Body", "label"), ("query", "team")])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rows", [6, 9])
def test_two_columns_need_no_settings(tmp_path, names, order, rows):
    (tmp_path / "a.csv").write_text("\n".join(",".join(row[::order]) for row in [names, *MESSAGES[:rows]]))
    assert pairs(tmp_path / "a.csv") == MESSAGES[:rows]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("In English,fr\nthe cat,le chat\na dog,un chien", "add 'prompt_column=In English' answer_column=fr to"),
        ("title,essay\nCats,They sleep for most of the day\nDogs,They bark", "could be the prompt"),
        ("options,answer\nthis or that,A\nhere or there,B", "could be the prompt"),
        ("id,text\n1,the cat\n2,a dog", "`prompt_column`"),
        ("Body,Question\nTom has five.,How many?\nAnn has six.,How much?", "`answer_column`"),
        ("\n".join(map(",".join, MESSAGES[6:])), "have no header"),
    ],
)
def test_two_columns_are_not_guessed_at(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        pairs(tmp_path / "a.csv")


def test_columns_can_be_named(file):
    write_rows(file, [{"q": {"text": "Q"}, "answer": "1", "target": "2"}])
    assert pairs(file, prompt_column="Q.text", answer_column="target") == [("Q", "2")]


def test_verl_rows_are_the_same_in_parquet_json_and_a_table_that_pandas_wrote(file, tmp_path):
    others = {"extra_info": {"index": 7, "score": 0.5}, "reward_model": {"ground_truth": "025"}}
    row = {"data_source": "aime", "prompt": [{"content": "Q", "role": "user"}], **others}
    pq.write_table(pa.Table.from_pylist([row | {"__index_level_0__": 0}]), tmp_path / "rows.parquet")
    (tmp_path / "rows.tsv").write_text("\t".join(row) + "\n" + "\t".join(map(str, row.values())))
    for path in (write_rows(file, [row]), tmp_path / "rows.parquet", tmp_path / "rows.tsv"):
        (example,) = examples(path)
        assert (json.loads(example["messages"]), example["answer"], example["source"]) == (ASKED, "025", "aime")
        assert json.loads(example["columns"]) == others


def test_other_columns_of_any_parquet_type_become_json(tmp_path):
    row = {"question": "Q", "answer": 1, "day": datetime.date(2025, 1, 2), "raw": b"\0\0\0", "gap": float("nan")}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    (example,) = examples(tmp_path / "rows.parquet")
    assert json.loads(example["columns"]) == {"day": "2025-01-02", "raw": "AAAA", "gap": None}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{body} {Question}", "Tom has five apples and eats two. How many?"),
        (
            r"{Question} Use \boxed{}, \boxed{{}} or \boxed{Answer}.",
            r"How many? Use \boxed{}, \boxed{} or \boxed{Answer}.",
        ),
        (r"{{Body}} x^{n} \frac{a}{b} {choices.1}", r"{Body} x^{n} \frac{a}{b} 4"),
        ("{prompt} Be brief.", "Q Be brief."),
    ],
)
def test_a_prompt_from_a_template(file, template, prompt):
    write_rows(file, [STORY | {"choices": [3, 4], "prompt": ASKED}])
    assert pairs(file, prompt_template=template) == [(prompt, "3")]


@pytest.mark.parametrize(
    ("more", "options", "unused"),
    [
        ({}, {"prompt_column": "Question"}, ["Body"]),
        ({"solution": "We take two from the five."}, {"prompt_template": "{Body} {Question}"}, []),
        (
            {"Body": "小明有五个苹果他吃了两个还送给朋友一个", "options": ["2", "3"]},
            {"prompt_template": "{Question}"},
            ["Body", "options"],
        ),
    ],
)
def test_notices_when_half_of_a_problem_would_go_unused(file, more, options, unused):
    assert list(dataset(write_rows(file, [STORY | more]), **options).unused) == unused


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"a": "Q", "b": "R", "answer": 1}, {}, "the columns are a, b, answer. Name the column with `prompt_column`"),
        ({"question": "Q", "answer": 1, "label": 2}, {}, "answer and label could each be the answer"),
        ({"question": "Q", "Question": "R", "answer": 1}, {}, "question and Question could each be the prompt"),
        ({"messages": [{"role": "assistant", "content": "1"}], "answer": 1}, {}, "no message of the user"),
        ({"prompt": "[{'content': 'Q'}\n {'content': 'R'}]", "answer": 1}, {}, "`prompt` must be text"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}, {}, "`prompt` must be text"),
        ({"question": "Q", "Answer": ""}, {}, "`Answer` is empty in the first 1 rows"),
        ({"question": " ", "answer": 1}, {}, "`question` must be text"),
        ({"question": "Q", "answer": [1, None]}, {}, "`answer` must be text"),
        (STORY, {"prompt_template": "{Bdy} {Question}"}, "uses `Bdy`, which is not a column"),
        (STORY, {"prompt_template": "{{Body}}"}, "uses no column"),
        (STORY, {"prompt_template": "{Body} {answer}"}, "would give away the answer"),
    ],
)
def test_a_mistake_is_named(file, row, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        pairs(write_rows(file, [row]), **options)


@pytest.mark.parametrize("missing", ["null", "NaN", '""'])
def test_a_missing_answer_is_no_answer_even_in_the_first_row(file, missing):
    file.write_text(f'{{"question": "Q", "answer": {missing}}}\n{{"question": "Q", "answer": 1}}')
    with pytest.raises(InputError, match="line 1: `answer` must be text"):
        pairs(file)


class TestWordProblems:
    def solve(self, question):
        first, second = map(int, re.findall(r"\d+", question))
        if re.search("gives away|takes out|lost", question):
            return "-", first, second, first - second
        low, high = sorted([first, second])
        return ("*", low, high, low * high) if "each" in question else ("+", low, high, low + high)

    def test_answers_are_right_and_no_sum_is_in_both_sets(self):
        sums = []
        for name in (word_problems.TRAIN, word_problems.HELD_OUT):
            rows = word_problems.word_problems(name)
            assert rows == word_problems.word_problems(name)
            assert len({row["question"] for row in rows}) == len(rows) >= 200
            for row in rows:
                operator, *numbers, result = self.solve(row["question"])
                assert row["answer"] == f"{max(numbers)} {operator} {min(numbers)} = {result}\nAnswer: {result}"
            sums.append({self.solve(row["question"]) for row in rows})
        assert not sums[0] & sums[1]
