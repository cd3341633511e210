"""Files that could be read as something else without any error."""

import pytest

from reprise.artifacts.data.parsing.answers import answer_in
from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.data.sets.dedup import answer_key
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import Source, TrainSource
from tests.files import write_rows


@pytest.mark.parametrize(("kind", "files"), [(TrainSource, ["problems", "test"]), (Source, ["train", "heldout"])])
def test_a_folders_only_named_split_is_not_taken_for_the_other(tmp_path, kind, files):
    for name in files:
        write_rows(tmp_path / f"{name}.jsonl", [{"question": name, "answer": 1}])
    with pytest.raises(InputError, match="has no split"):
        read_dataset(kind(path=str(tmp_path)))


def test_quotes_of_the_text_that_join_rows_make_a_broken_one(tmp_path):
    (tmp_path / "a.tsv").write_text('question\tanswer\n"Tis\t1\nb\t2\nis 12"\t3\nd\t4\n')
    assert "a.tsv, line 2: quotes make one row" in read_dataset(Source(path=str(tmp_path / "a.tsv"))).first_broken[0]


def test_a_spreadsheets_error_is_no_answer(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\na,#N/A\nd,4\n")
    assert "a.csv, line 2" in read_dataset(Source(path=str(tmp_path / "a.csv"))).first_broken[0]


@pytest.mark.parametrize(
    ("solution", "answer"),
    [(r"The roots are $\boxed{2}$ and $x = \boxed{ 3}$.", "2, 3"), (r"First $\boxed{2}$, so we get $\boxed{3}$.", "3")],
)
def test_boxes_side_by_side_are_one_answer(solution, answer):
    assert answer_in(solution, "solution", is_solution=True) == answer


def test_a_box_that_is_never_closed_adds_no_empty_part():
    assert answer_in(r"So \boxed{ \boxed{3}", "solution", is_solution=True) == "3"


def test_only_other_values_are_conflicting_answers():
    assert len(set(map(answer_key, ["1200", "01200", "1,200", "1200.00"]))) == 1
    assert len(set(map(answer_key, ["1200", "120", "1200.5", "1200.05", "12,00", "-1200"]))) == 6
    for same in (["New York", "new  york"], ['["a", "b"]', '["b", "a"]'], ['{"a": 1, "b": 2}', '{"b":2,"a":1}']):
        assert len(set(map(answer_key, same))) == 1
