import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from reprise.artifacts.data import word_problems
from reprise.artifacts.data.examples import read_dataset
from reprise.artifacts.data.prompts import make_prompts
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Source
from tests.files import SAVED_AS, write_rows

ROWS = [{"question": "A café sells 2 €-cakes.\nHow many?", "answer": "2"}, {"question": "Agent?", "answer": "007"}]
PAIRS = [(row["question"], row["answer"]) for row in ROWS]


def pairs(path, **options):
    examples = read_dataset(Source(path=str(path), **options)).examples
    return [(example.messages[-1]["content"], example.answer) for example in examples]


@pytest.mark.parametrize("variant", SAVED_AS)
def test_reads_json_lines_however_they_were_saved(tmp_path, variant):
    file = write_rows(tmp_path / "rows.jsonl", ROWS)
    file.write_bytes(SAVED_AS[variant](file.read_text()))
    assert pairs(file) == PAIRS


def test_reads_an_array_and_parquet(tmp_path):
    (tmp_path / "rows.JSON").write_text(json.dumps(ROWS, indent=2))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert pairs(tmp_path / "rows.JSON") == pairs(tmp_path / "rows.parquet") == PAIRS


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ('{"input": "Q", "target": 1.50, "idx": 0}', "1.50"),
        ('{"question": "Q", "answer": "So 3 * 400 = <<3*400=1200>>1200\\n#### 1,200"}', "1,200"),
        ('{"Problem": "Q", " Label": 0}', "0"),
        ('{"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "1/2"}}', "1/2"),
    ],
)
def test_knows_the_usual_columns(tmp_path, line, answer):
    (tmp_path / "rows.jsonl").write_text(line)
    assert pairs(tmp_path / "rows.jsonl") == [("Q", answer)]


def test_columns_can_be_named_and_rows_limited(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"q": "Q", "answer": "1", "target": "2"}] * 3)
    assert pairs(file, prompt_column="q", answer_column="target", limit=2) == [("Q", "2")] * 2


def test_warns_when_half_of_a_problem_would_go_unused(tmp_path):
    rows = [{"Body": "Tom has five apples and eats two", "Question": "How many?", "Answer": 3, "Type": "Subtraction"}]
    (warning,) = read_dataset(Source(path=str(write_rows(tmp_path / "rows.jsonl", rows)))).warnings
    assert "`Body` is not used" in warning


GOOD = '{"question": "Q", "answer": 1}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n[]\n", "is empty"),
        (GOOD + '\n{"question": "Q"\n' + GOOD, "line 3: not valid JSON"),
        (GOOD + '{"question": "Q"}', "line 2: `answer` must be one answer"),
        (GOOD + '{"question": "Q", "answer": NaN}', "line 2: `answer` must be one answer"),
        ('{"question": "Q", "answer": null}\n' + GOOD, "line 1: `answer` must be one answer"),
        (GOOD + '{"question": " ", "answer": 1}', "line 2: `question` must be text"),
        (GOOD + '{"question": "\\ud83d", "answer": 1}', "half of a character"),
        (GOOD + '"text"', "line 2: a row must be an object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"text": "Q", "answer": 1}', "the columns are text, answer. Name the column with `prompt_column`"),
        ('{"question": "Q", "answer": 1, "label": 2}', "answer and label could each be the answer"),
        ('{"messages": [{"role": "assistant", "content": "1"}], "answer": 1}', "ends with the assistant's reply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        pairs(tmp_path / "rows.jsonl")


def test_damaged_utf8_is_not_read_as_another_encoding(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes('{"question": "é", "answer": 1}\n'.encode() + b'{"question": "\xff"}')
    with pytest.raises(InputError, match="line 2: this is not readable text"):
        pairs(tmp_path / "rows.jsonl")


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
            assert all(str(self.solve(row["question"])[-1]) == row["answer"] for row in rows)
            sums.append({self.solve(row["question"]) for row in rows})
        assert not sums[0] & sums[1]


class TestPrompts:
    def test_ids_are_those_of_tokenizer_json(self, smollm):
        # transformers' AutoTokenizer drops this model's digit splitting, and gives other ids for these.
        texts = ["x =  42\n\n17", "a\n 5"]
        declared = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
        assert Tokenizer(smollm).encode(texts) == [declared.encode(text).ids for text in texts]

    def test_the_template_is_applied_once_and_a_rows_own_system_message_wins(self, smollm, tmp_path):
        own = [{"role": "system", "content": "Own"}, {"role": "user", "content": "{{ Q }}"}]
        file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "{{ Q }}", "answer": 1}, {"prompt": own, "answer": 1}])
        prompts = make_prompts(read_dataset(Source(path=str(file))).examples, Tokenizer(smollm), "Ours")
        assert [prompt.text for prompt in prompts] == [
            f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{{{{ Q }}}}<|im_end|>\n<|im_start|>assistant\n"
            for system in ("Ours", "Own")
        ]
        assert prompts[0].token_ids.count(1) == 3
