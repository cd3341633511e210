"""`share`, `limit` and labels."""

import hashlib
import random
from collections import Counter

import pytest

from reprise.artifacts.data.sets.labels import label_counts
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.data import Data
from reprise.artifacts.recipe.sections.evaluation import EvalSet, ValidationSet
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.tasks.checks.data import RecipeData
from tests.artifacts.data.sets import dataset, pairs
from tests.files import write_rows

SORTED = [(f"message {n}", f"label_{n // 30}") for n in range(450)]


@pytest.fixture
def write(tmp_path):
    return lambda rows: write_rows(tmp_path / "rows.jsonl", [{"text": text, "label": label} for text, label in rows])


def position(text):
    return int(hashlib.sha256(text.replace(" ", "").encode()).hexdigest(), 16) / 2**256


@pytest.mark.parametrize("rows", [200, 450])
def test_a_rows_side_follows_from_its_prompt_alone(write, rows):
    shuffled = random.Random(rows).sample([(text, text) for text, _ in SORTED[:rows]], rows)
    file = write((f"“{text.upper()}”;  ?", answer) for text, answer in shuffled)
    low, high = ([answer for _, answer in pairs(file, kind=kind, share=0.1)] for kind in (EvalSet, ValidationSet))
    assert low == [text for text, _ in shuffled if position(text) < 0.1]
    assert high == [text for text, _ in shuffled if position(text) > 0.9]


@pytest.mark.parametrize(("share", "rows"), [(0.1, 10), (0.25, 4), (0.4, 3)])
def test_every_label_with_enough_rows_is_in_all_sets_and_no_row_in_two(write, share, rows):
    path = str(write((f"message {n}", f"label_{n // rows}") for n in range(60 * rows)))
    data = RecipeData(
        Data(train={"path": path}), [EvalSet(path=path, share=share)], [ValidationSet(path=path, share=share)]
    )
    sets, problems = data.audited(Reward(name="exact"), None)
    numbers = [each.keys("row")[each.kept].tolist() for each in sets.values()]
    assert sorted(row for own in numbers for row in own) == list(range(60 * rows)) and not problems
    train, validation, held_out = (each.labels for each in sets.values())
    assert len(train) == len(held_out) == 60
    assert validation.keys() == {label for label, taken in held_out.items() if rows - taken > 1}


@pytest.mark.parametrize("limit", [1, 15, 60])
def test_a_limit_is_spread_over_labels_and_keeps_the_files_order(write, limit):
    taken = pairs(write(SORTED), limit=limit)
    assert taken == [row for row in SORTED if row in taken] and len(taken) == limit
    assert len({label for _, label in taken}) == min(limit, 15)
    ranks = dataset(write(SORTED)).ranks
    assert taken == [row for row, rank in zip(SORTED, ranks, strict=True) if rank < limit]
    assert taken == pairs(write(SORTED[::-1]), limit=limit)[::-1]
    assert pairs(write(SORTED), limit=1, first=limit) == SORTED[:limit]


def test_a_limit_gives_no_row_of_a_share_back_to_training(write):
    path = str(write(SORTED))
    whole = RecipeData(Data(train={"path": path}), [EvalSet(path=path, share=0.2, limit=5)]).audited(Reward(), None)[0]
    assert whole["train"].kept.sum() == 450 - sum(position(text) < 0.2 for text, _ in SORTED)
    some = RecipeData(Data(train={"path": path, "limit": 50}), [EvalSet(path=path, share=0.2)]).audited(Reward(), None)[
        0
    ]
    assert some["train"].kept.sum() == 50


def test_training_leaves_out_a_share_whose_rows_it_words_otherwise(write):
    path = str(write(SORTED))
    data = RecipeData(
        Data(train={"path": path, "prompt_template": "Say: {text}", "answer_column": "label"}),
        [EvalSet(path=path, share=0.2)],
    )
    train, held_out = (each.keys("row")[each.kept].tolist() for each in data.audited(Reward(), None)[0].values())
    assert sorted(train + held_out) == list(range(450))


@pytest.mark.parametrize("validating", [0, 1])
def test_each_phase_leaves_out_the_validation_rows_of_any(write, validating):
    source = {"path": str(write((text, text) for text, _ in SORTED))}
    phases = [{"name": "sft", "algorithm": {"name": "sft"}}, {"name": "rl"}]
    phases[validating]["validation"] = {"sets": [source | {"share": 0.1}]}
    recipe = Recipe(
        model={"path": "m"}, data={"train": source}, eval={"sets": [source | {"share": 0.1}]}, phases=phases
    )
    for phase in (both := list(recipe.each_phase().values())):
        train = RecipeData.of(phase, phases=both).audited(Reward(), None)[0]["train"]
        assert train.keys("row")[train.kept].tolist() == [
            n for n, row in enumerate(SORTED) if 0.1 < position(row[0]) < 0.9
        ]


@pytest.mark.parametrize("options", [{"limit": 7}, {"share": 0.2}, {"share": 0.4, "limit": 3}], ids=str)
def test_repeats_of_a_prompt_are_taken_together_and_change_no_choice(write, options):
    problems = [(f"problem {n}", f"town {n}") for n in range(30)]
    once = pairs(write(problems), kind=EvalSet, **options)
    assert once and pairs(write(problems * 32), kind=EvalSet, **options) == once * 32


def test_a_share_of_no_row_is_refused(write):
    with pytest.raises(InputError, match="takes none of the 3 rows"):
        dataset(write(SORTED[:3]), EvalSet, share=0.001)


@pytest.mark.parametrize(
    ("answers", "are_labels"),
    [
        (["spam", "not spam"] * 3, True),
        (["0", "1", "2"] * 5, True),
        (["2", "4", "9"] * 5, False),
        ([str(n % 40) for n in range(400)], False),
        (['{"a": 1}', '{"a": 2}'] * 5, False),
        (["Paris"] * 30 + [f"Town {n}" for n in range(10)], False),
        (["yes"] * 9, False),
    ],
)
def test_which_answers_are_labels(answers, are_labels):
    assert label_counts(answers) == (Counter(answers) if are_labels else {})
