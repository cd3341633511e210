"""Every format gives the same rows, however the file was saved."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise.artifacts.data.readers import json_rows, records
from reprise.artifacts.data.readers.records import read_records
from reprise.artifacts.data.readers.rows import MAX_NESTING, MAX_ROW_SIZE
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text
from tests.artifacts.data.sets import dataset, pairs
from tests.files import SAVED_AS

PAIRS = [('A café sells 2 €-cakes; "big", too.', "025"), ("Half?", "1/2"), ("NA", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
GOOD = '{"question": "Q", "answer": 1}\n'


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


WRITERS = {
    "rows.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "array.JSON": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "one-line.json": json.dumps,
    "rows.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "rows.tsv": lambda rows: table(rows, "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("variant", SAVED_AS)
def test_text_however_it_was_saved_and_packed(tmp_path, name, variant):
    content = SAVED_AS[variant](WRITERS[name](ROWS))
    (tmp_path / name).write_bytes(content)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    assert pairs(tmp_path / name) == pairs(tmp_path / f"{name}.gz") == PAIRS


def test_parquet_packed_or_not(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), file := tmp_path / "rows.parquet", row_group_size=2)
    (tmp_path / "rows.parquet.gz").write_bytes(gzip.compress(file.read_bytes()))
    assert pairs(file) == pairs(tmp_path / "rows.parquet.gz") == PAIRS
    pq.write_table(pa.table({"question": ["Q"], "answer": pa.array([0.1], pa.float32())}), file)
    assert pairs(file) == [("Q", "0.1")]


CELLS = st.text('ab1 ,;\t|"\n{é', min_size=1, max_size=8).map(lambda text: f"x{text}")


@settings(max_examples=40)
@given(st.lists(st.fixed_dictionaries({"question": CELLS, "answer": CELLS}), min_size=1, max_size=4))
def test_any_cells_come_back_as_the_standard_library_wrote_them(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("rows")
    for name, write in WRITERS.items():
        if name == "rows.tsv" and any({"\t", "\n"} <= {*"".join(row.values())} for row in rows):
            continue  # such a row could be several
        (folder / name).write_text(write(rows))
        assert [record.columns for record in read_records(str(folder / name), ("question", "answer"))] == rows


@given(st.text("a\r\né€", max_size=12), st.sampled_from(["utf-8", "utf-16", "gb18030"]), st.integers(4, 7))
def test_text_does_not_depend_on_where_blocks_end(text, encoding, size):
    raw = text.encode(encoding)
    blocks = (raw[start : start + size] for start in range(0, len(raw), size))
    assert "".join(records._text(blocks, "file", encoding)) == io.TextIOWrapper(io.BytesIO(raw), encoding).read()


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
@pytest.mark.parametrize(
    ("encoding", "text", "line"),
    [
        ("cp1251", "Сколько?", 3),
        ("gbk", "小明有几个苹果", 3),
        ("cp1252", "Café", 3),
        ("utf-16", "Q", 1),
        ("utf-16-be", "Q", 1),
    ],
)
def test_text_that_is_not_utf8_needs_its_encoding(tmp_path, name, encoding, text, line):
    rows = [{"question": each, "answer": "1"} for each in ["A"] * (1 + (name == "rows.jsonl"))]
    rows.append({"question": text, "answer": "1"})
    (tmp_path / name).write_text(WRITERS[name](rows), encoding=encoding)
    with pytest.raises(InputError, match=f"line {line}: this is not UTF-8 text.*`encoding`"):
        pairs(tmp_path / name)
    assert pairs(tmp_path / name, encoding=encoding)[-1] == (text, "1")


def test_other_files_are_utf8_and_an_encoding_is_one_that_python_has(tmp_path):
    (tmp_path / "recipe.yaml").write_text("seed: 1\n# Сколько", encoding="cp1251")
    with pytest.raises(InputError, match="line 2: this is not UTF-8"):
        read_text(tmp_path / "recipe.yaml")
    for name in ("chinese-ish", "hex"):
        with pytest.raises(ValueError, match=f"no encoding `{name}`"):
            dataset("a.csv", encoding=name)


def test_json_rows_and_lines_do_not_depend_on_how_much_is_held(monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_SIZE", 40)
    text = "".join(f'{{"n": {n},\n "x": "{"y" * (n % 9)}"}}\n' + "\n" * (n % 2) for n in range(99))
    rows = list(json_rows.json_rows((text[start : start + 7] for start in range(0, len(text), 7)), "file"))
    starts = [number for number, line in enumerate(text.splitlines(), 1) if line.startswith("{")]
    assert [(row.line, row.columns["n"]) for row in rows] == list(zip(starts, range(99), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "Problems, 2025\n\nquestion,answer\nQ,1\n",
        "Problem;;\n;;\nQuestion;Answer;\nQ;1;\n;;\n",
        "sep=;\nquestion;answer\nQ;1\n",
        'question, answer\n"Q", "1"\n , \n',
        "question,answer\nQ,1\n\ufeffquestion,answer\n",
        ",question,answer\n0,Q,1\n",
    ],
)
def test_what_spreadsheets_add_to_a_table(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    assert pairs(tmp_path / "rows.csv") == [("Q", "1")]


def test_a_title_and_a_decimal_comma_are_pointed_out(tmp_path):
    (tmp_path / "rows.csv").write_text("Sums, all\nq;a\nQ;0,5\n")
    title, comma = dataset(tmp_path / "rows.csv", prompt_column="q", answer_column="a").notes
    assert "header is on line 2" in title and "line 3: 0,5 stays as written" in comma


def test_tabs_without_quoting(tmp_path):
    (tmp_path / "rows.tsv").write_text('question\tanswer\n"Go", she said\t1\n')
    assert pairs(tmp_path / "rows.tsv") == [('"Go", she said', "1")]


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("rows.jsonl", GOOD + '\n{"question": "Q", "answer":\n' + GOOD + '"text"\n{"question": "Q"}\n', [3, 5, 6]),
        ("rows.csv", 'question,answer\n"Q\nQ",1\nQ,1,200\n\nQ\n"Q" Q,1\nQ,\nQ,1\n', [4, 6, 7, 8]),
        ("rows.json", '[\n{"question": "Q",\n"answer": 1},\n7,\n' + GOOD + "]", [4]),
    ],
)
def test_every_broken_row_is_counted_with_its_line_and_the_others_are_read(tmp_path, name, text, lines):
    (tmp_path / name).write_text(text)
    read = dataset(tmp_path / name)
    assert [int(re.search(rf"{name}, line (\d+)", each)[1]) for each in read.first_broken] == lines
    assert (read.rows, read.broken) == (len(lines) + 2, len(lines))


def nested(levels):
    return '{"question": "Q", "answer": 1, "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", " \n[]\n", "is empty"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.json", "[" + GOOD, "ends before its array does"),
        ("a.json", '[\n{"question": "Q",\n"answer" 1}]', "line 3, row 1: not valid JSON"),
        ("a.jsonl", GOOD + '{"question": "\\ud83d", "answer": 1}', "line 2: it holds half of a character"),
        ("a.jsonl", GOOD + '{"question": "Q", "answer": 1, "x": "\\ud83d"}', "line 2: it holds half of a character"),
        ("a.jsonl", GOOD + '{"question": "Q", "answer": ' + "9" * 5000 + "}", "too many digits"),
        ("a.jsonl", GOOD + nested(MAX_NESTING + 1), "line 2: nested too deeply"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"question": "é", "answer": 1}\n'.encode() + b'{"question": "\xff"}', "line 2: this is not UTF"),
        ("a.csv", 'question,answer\nQ,1\n"Q,1\nQ,1\n"Q",1\n', "line 3: a quote that opens here is not closed"),
        ("a.csv", "question,answer,answer\nQ,1,2\n", "two columns are called `answer`"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 99)[:-12], "Check that it is whole"),
        ("a.parquet", "PAR1", "as Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
        ("a.xlsx", "", "the name must end in"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=re.escape(message)):
        pairs(tmp_path / name)


def test_the_limits_of_a_row(tmp_path):
    (tmp_path / "deep.jsonl").write_text(nested(MAX_NESTING))
    assert pairs(tmp_path / "deep.jsonl") == [("Q", "1")]
    for size in (MAX_ROW_SIZE - 100, MAX_ROW_SIZE + 1, 3 * MAX_ROW_SIZE):
        rows = [{"question": "Q", "answer": "1"}, {"question": "x" * size, "answer": "1"}]
        (tmp_path / "a.jsonl").write_text(WRITERS["rows.jsonl"](rows))
        (tmp_path / "a.csv").write_text(f"question,answer\nQ,1\n{'x' * size},1\n")
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
        for name, place in {"a.jsonl": "line 2", "a.csv": "line 3", "a.parquet": "row 2"}.items():
            read = read_records(str(tmp_path / name), ("question", "answer"))
            if size < MAX_ROW_SIZE:
                assert [record.columns for record in read] == rows
            else:
                with pytest.raises(InputError, match=f"{place}: the row is larger than the limit of 8 MiB"):
                    list(read)
