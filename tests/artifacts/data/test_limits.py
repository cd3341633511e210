"""Small files that stand for far more than any real set are refused before they are unpacked."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from reprise.artifacts.data.readers import locating, parquet, rows
from reprise.artifacts.data.readers.records import read_records
from reprise.artifacts.data.readers.rows import MAX_COLUMNS, MAX_ROW_SIZE
from reprise.artifacts.errors import InputError
from tests.artifacts.data.sets import pairs


@pytest.fixture
def undecoded(monkeypatch):
    monkeypatch.setattr(parquet, "_require_small", lambda *_: pytest.fail("rows were decoded"))


def coded(size, indices):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), ["Q", "x" * size])


def write(file, column, **options):
    """Without Arrow's schema, a reader takes the column for plain text."""
    table = pa.table({"question": column})
    pq.write_table(table, file, compression="zstd", store_schema=False, dictionary_pagesize_limit=1 << 30, **options)
    return str(file)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda: coded(MAX_ROW_SIZE + 1, [0] * 2000 + [1] * 50), "row 2001: the row is larger than the limit"),
        (lambda: pa.ListArray.from_arrays([0, 0, 1, 30], coded(1 << 20, [1] * 30)), "row 3: the row is larger"),
        (lambda: pa.StructArray.from_arrays([coded(MAX_ROW_SIZE + 1, [0, 1])], ["text"]), "row 2: the row is larger"),
        (lambda: coded(1 << 20, [1] * 300), "unpacks to more than the limit of 1,000 times"),
    ],
    ids=["rows", "list", "record", "sum"],
)
def test_a_dictionary_is_measured_before_it_is_decoded(tmp_path, undecoded, column, message):
    with pytest.raises(InputError, match=message):
        next(read_records(write(tmp_path / "a.parquet", column()), ()))


def test_endless_repeats_are_refused_before_the_first_row(tmp_path, undecoded, monkeypatch):
    monkeypatch.setattr(rows, "ALWAYS_UNPACKED", 1 << 20)
    write(tmp_path / "a.parquet", pa.nulls(1_000_000, pa.int8()))
    (tmp_path / "a.jsonl.zst").write_bytes(pa.compress(b'{"question": "Q"}\n' * 200_000, "zstd", asbytes=True))
    (tmp_path / "b.parquet.gz").write_bytes(gzip.compress(bytes(20 << 20)))
    for file in tmp_path.iterdir():
        with pytest.raises(InputError, match="unpacks to more than the limit"):
            next(read_records(str(file), ()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dictionary_pagesize_limit": 2000, "write_batch_size": 10},
        {"row_group_size": 1500},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
    ],
    ids=str,
)
def test_measuring_changes_no_row(tmp_path, options):
    kinds = {
        "text": pa.large_string(),
        "turns": pa.list_(pa.struct({"role": pa.string(), "parts": pa.list_(pa.string())})),
        "pair": pa.list_(pa.string(), 2),
        "map": pa.map_(pa.string(), pa.string()),
        "json": pa.json_(),
        "label": pa.dictionary(pa.int32(), pa.string()),
    }

    def values(text):
        return [text, [{"role": text, "parts": [text, None]}, None], [text, ""], [(text, text)], f'"{text}"', text]

    written = [dict(zip(kinds, values(f"number {n}") if n % 7 else [None] * 6, strict=True)) for n in range(3000)]
    for row in written:
        row["pair"] = row["pair"] or ["", ""]
    columns = {name: pa.array([row[name] for row in written], kind) for name, kind in kinds.items()}
    pq.write_table(pa.table(columns), file := tmp_path / "a.parquet", **options)
    assert [record.columns for record in read_records(str(file), ())] == written


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_the_limit_of_columns(tmp_path, name):
    def read(count):
        row = {"question": "Q", "answer": "1"} | {f"c{n}": "x" for n in range(count - 2)}
        (tmp_path / "a.csv").write_text(f"{','.join(row)},,,\n{','.join(row.values())}")
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
        return pairs(tmp_path / name)

    assert read(MAX_COLUMNS) == [("Q", "1")]
    with pytest.raises(InputError, match="the limit of 1,000 columns"):
        read(MAX_COLUMNS + 1)


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_a_readme_of_nested_aliases(tmp_path, level):
    (tmp_path / "a.csv").write_text("question,answer\nQ,1")
    levels = "".join(f"a{n + 1}: &a{n + 1} {level.format(n)}\n" for n in range(60))
    (tmp_path / "README.md").write_text(f"---\na0: &a0 {{x: 1}}\n{levels}configs: [{{config_name: *a60}}]\n---\n")
    with pytest.raises(InputError, match="not valid"):
        pairs(tmp_path)


def test_links_that_double_at_each_level(tmp_path, monkeypatch):
    monkeypatch.setattr(locating, "MOST_FOLDERS", 100)
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(f"../{level + 1}")
    with pytest.raises(InputError, match="the limit of 100 folders"):
        pairs(tmp_path / "0")
