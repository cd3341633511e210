import json
import math
from types import SimpleNamespace

import pytest
from PIL import Image

from reprise.artifacts.formats.parity import Margins, Terms
from reprise.artifacts.report.parity import describe_verdict, draw_verdict
from reprise.engines.parity.sides import RunResult
from reprise.engines.parity.verdict import BatchFigures, judge

RISING = (0.1, 0.3, 0.6, 0.9)
BATCH = BatchFigures([-1.0, -2.0], 2.0)


def side(name, rewards=RISING, accuracy=0.9, offsets=(-0.005, 0, 0.005), rows=1000):
    return [
        RunResult(
            run=f"{name}{seed}",
            seed=seed,
            created=10,
            task={},
            set_up={"accelerator": name, "image": "same"},
            rewards=[reward + offset for reward in rewards],
            scores={"test": SimpleNamespace(accuracy=accuracy + offset, baseline=0.1, rows=rows, samples=1)},
        )
        for seed, offset in enumerate(offsets)
    ]


def verdict_on(second, batch=BATCH, first=None, first_batch=BATCH, stored=0):
    return judge(first or side("a"), second, [first_batch, batch], Terms(margins=Margins(), stored=stored))


def having(verdict, alike):
    return [each.name for each in verdict.findings if each.alike is alike]


def test_close_sides_are_alike():
    verdict = verdict_on(side("b", accuracy=0.91), BatchFigures([-1.01, -1.99], 2.05))
    assert (verdict.alike, verdict.notes, verdict.margins_precede_runs) == (True, (), True)
    assert (verdict.first.set_up, verdict.second.set_up) == ({"accelerator": "a"}, {"accelerator": "b"})
    assert not verdict_on(side("b"), stored=11).margins_precede_runs


@pytest.mark.parametrize(
    ("second", "batch", "unlike"),
    [
        (side("b"), BatchFigures([-1.5, -1.5], 2.0), "logprobs"),
        (side("b"), BatchFigures([math.nan, -2.0], 2.0), "logprobs"),
        (side("b"), BatchFigures(BATCH.logprobs, 1.0), "grad_norm"),
        (side("b"), BatchFigures(BATCH.logprobs, 0.0), "grad_norm"),
        (side("b"), BatchFigures(BATCH.logprobs, None), "grad_norm"),
        (side("b", rewards=(0.1, 0.1, 0.2, 0.9)), BATCH, "reward/mean"),
        (side("b", rewards=(0.1, 0.5, 0.6, 0.7)), BATCH, "reward/final"),
        (side("b", accuracy=0.99), BATCH, "accuracy/test"),
    ],
)
def test_any_one_difference_makes_them_unlike(second, batch, unlike):
    verdict = verdict_on(second, batch)
    assert (verdict.alike, having(verdict, False)) == (False, [unlike])
    assert unlike in verdict.notes[0]
    json.dumps(verdict.model_dump(mode="json"), allow_nan=False)


def test_equal_means_with_much_noise_are_inconclusive_unless_something_else_differs():
    noisy = side("b", offsets=(-0.1, 0, 0.1))
    verdict = verdict_on(noisy)
    assert (verdict.alike, having(verdict, None)) == (None, ["reward/mean", "reward/final", "accuracy/test"])
    assert "straddles" in verdict.notes[0]
    assert verdict_on(noisy, BatchFigures(BATCH.logprobs, 1.0)).alike is False


def test_two_seeds_are_inconclusive_but_a_fixed_batch_that_differs_is_told():
    assert verdict_on(side("b")[:2]).alike is None
    verdict = verdict_on(side("b")[:2], BatchFigures(BATCH.logprobs, 1.0))
    assert (verdict.alike, having(verdict, False)) == (None, ["grad_norm"])
    assert "these have 3 and 2" in verdict.notes[0] and "grad_norm" in verdict.notes[1]


def test_sides_that_learn_nothing_prove_nothing():
    first, second = (side(name, rewards=[0.1] * 4, accuracy=0.1) for name in "ab")
    verdict = verdict_on(second, first=first)
    assert (verdict.alike, having(verdict, None), having(verdict, False)) == (None, [], [])
    assert "No side has gained" in verdict.notes[0]


def test_a_batch_without_a_gradient_and_a_set_of_ten_rows_prove_nothing():
    flat = BatchFigures(BATCH.logprobs, 0.0)
    verdict = verdict_on(side("b"), flat, first_batch=flat)
    assert (verdict.alike, having(verdict, None)) == (None, ["grad_norm"])
    verdict = verdict_on(side("b", rows=10), first=side("a", rows=10))
    assert (verdict.alike, having(verdict, None)) == (None, ["accuracy/test"])


def test_the_text_and_the_plot_take_missing_figures(tmp_path):
    verdict = verdict_on(side("b", accuracy=0.2), BatchFigures([math.inf, 0.0], None))
    lines = [line.split() for line in describe_verdict(verdict).splitlines()]
    assert lines[0] == ["Parity:", "unlike"] and ["grad_norm", "2", "none", "none", "0.05", "unlike"] in lines
    draw_verdict(verdict, [[RISING], [RISING[::-1]]], tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").format == "PNG"
