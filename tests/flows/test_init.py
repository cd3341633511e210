"""`reprise init`, which writes only what passes preflight."""

from pathlib import Path

import pytest

from reprise.engines.accelerators.devices import Device
from reprise.engines.accelerators.npu.accelerator import Npu
from reprise.engines.rl.placement import Devices
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.recipe_data import RecipeData
from tests.files import write_rows


@pytest.fixture
def init(tmp_path, monkeypatch, smollm):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))

    def run(*arguments):
        outcome = _execute(["init", "--model", str(smollm), *arguments])
        return outcome.problem or read_recipe(outcome.data["recipe"], [], Path.cwd())

    return run


def write(name, answer="7", column="question", start=0):
    Path(name).parent.mkdir(exist_ok=True)
    write_rows(Path(name), [{column: f"Problem {start + n}?", "answer": answer} for n in range(40)])


def usable(recipe):
    sets, _ = RecipeData(recipe.data, recipe.eval.sets).audited(recipe.reward, None)
    return [int(each.kept.sum()) for each in sets.values()]


def test_without_data_it_takes_the_built_in_problems(init):
    assert init().data.train.path == "builtin:word-problems/train"
    assert "--force" in init()


@pytest.mark.parametrize(("answer", "reward"), [(r"\frac{1}{2}", "math"), ("B", "multiple_choice"), ("Paris", "exact")])
def test_it_finds_the_files_and_the_reward(init, answer, reward):
    write("my_train.jsonl", answer)
    write("my_test.jsonl", answer, start=40)
    recipe = init()
    assert (recipe.reward.name, Path(recipe.eval.sets[0].path).name) == (reward, "my_test.jsonl")


@pytest.mark.parametrize("data", ["data/rows.jsonl", "data", "data/*.jsonl"])
def test_rows_that_are_held_out_are_not_trained_on(init, data):
    write("data/rows.jsonl", column="text")
    assert usable(init(data, "data.train.prompt_column=text", "-o", "elsewhere/recipe.yaml")) == [36, 4]


def test_a_folders_test_split_is_used(init):
    write("data/train.jsonl")
    write("data/test.jsonl", start=40)
    assert usable(init("data")) == [40, 40]


@pytest.mark.parametrize(("count", "training"), [(1, 1), (2, 1), (7, 2), (8, 4)])
def test_every_device_gets_work(init, monkeypatch, count, training):
    monkeypatch.setattr(Npu, "detect", lambda _: [Device(str(n), "Chip", 64, 64, model="910b") for n in range(count)])
    recipe = init("pool.accelerator=npu")
    assert (recipe.pool.device, Devices.of(recipe).in_use, recipe.train.parallel.ranks) == ("910b", count, training)


def test_nothing_is_written_that_cannot_run(init):
    write("a.jsonl")
    write("b.jsonl", column="text")
    assert "could each be the data" in init()
    assert "no prompt under" in init("a.jsonl", "--eval", "b.jsonl")
    assert not list(Path().glob("*recipe*"))
