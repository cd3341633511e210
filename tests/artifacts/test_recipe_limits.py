"""Recipes that would take gigabytes or never be answered are refused, and large real ones are not."""

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import all_keys
from reprise.artifacts.recipe.load import load_recipe
from reprise.artifacts.store.runs import Run, RunRecord

RECIPE = "model: {path: a/b}\ndata: {train: {path: t.jsonl}}\neval: {sets: [{path: e.jsonl}]}\n"


@pytest.fixture
def load(tmp_path):
    def load(more="", *overrides):
        (tmp_path / "recipe.yaml").write_text(RECIPE + more)
        return load_recipe(tmp_path / "recipe.yaml", overrides, tmp_path)

    return load


def nested_aliases(shape):
    return "".join(f"a{n}: &a{n} {shape.replace('X', f'*a{n - 1}' if n else 'x')}\n" for n in range(15))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (nested_aliases("[X, X, X, X, X, X, X, X, X]"), "20,000 keys and values, with its aliases"),
        (nested_aliases("{p: X, q: X, r: X, s: X}"), "20,000 keys and values, with its aliases"),
        (nested_aliases("[[[X]]]"), "32 levels"),
        ("a: &a [*a]", "32 levels"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20}]", "1,000,000 characters, with its aliases"),
        ("a:\n" + "- 1\n" * 25_000, "20,000 keys and values"),
        ("# padding\n" * 110_000, "may have 1,000,000"),
        ("phases:\n" + "".join(f"- name: p{n}\n" for n in range(33)), "`phases` is 33, and the limit is 32"),
        ("validation:\n  sets:\n" + "  - path: v.jsonl\n" * 1001, "`validation.sets` is 1,001"),
        ("accelerators:\n" + "".join(f"  chip{n}: {{}}\n" for n in range(17)), "more than 16"),
        ("phases: [{name: p, rollout: {replicas: 100000000}}]", "phase `p`: `rollout.replicas` is 100,000,000"),
        ("accelerators: {npu: {pool: {nodes: 100000000}}}", "`accelerators.npu`: `pool.nodes`"),
        ("rollout: {tensor: [1, 100000]}", "`rollout.tensor.1` is 100,000"),
        ("train: {parallel: {data: 1024, tensor: 8, pipeline: 8}}", "ranks in `train.parallel` is 65,536"),
        ("rollout: {replicas: 4096, tensor: 8}", "times `rollout.tensor` is 32,768"),
        ("rollout: {prompts: 100000, samples: 1000}", "times `rollout.samples` is 100,000,000"),
        ("train: {epochs: 1e308}", "`train.epochs` is too large"),
    ],
    ids=lambda value: value[:24],
)
def test_what_passes_a_limit_is_refused(load, more, message):
    with pytest.raises(InputError, match=message):
        load(more)


def test_no_whole_number_of_the_schema_is_without_a_limit(load):
    keys = [key for key, field in all_keys() if "int" in str(field.annotation) and "dict" not in str(field.annotation)]
    assert len(keys) > 50
    for key in keys:
        with pytest.raises(InputError):
            load("", f"{key}={10**13}")


def test_a_file_that_is_extended_twice_at_every_level_is_read_once(load, tmp_path):
    (tmp_path / "0.yaml").write_text("seed: 7")
    for level in range(1, 40):
        (tmp_path / f"{level}.yaml").write_text(f"extends: [{level - 1}.yaml, {level - 1}.yaml]")
    assert load("extends: 30.yaml").seed == 7
    with pytest.raises(InputError, match="more than 32 files"):
        load("extends: 39.yaml")


def test_a_later_file_counts_even_if_an_earlier_one_says_the_same(load, tmp_path):
    for name, seed in [("a", 1), ("b", 2), ("c", 1)]:
        (tmp_path / f"{name}.yaml").write_text(f"seed: {seed}")
    assert load("extends: [a.yaml, b.yaml, c.yaml]").seed == 1


def test_a_message_is_short_however_much_is_wrong(load):
    with pytest.raises(InputError) as refusal:
        load(f"seed: {'x' * 100_000}\n" + "".join(f"key{n}: 1\n" for n in range(2000)))
    assert len(str(refusal.value)) < 10_000


def test_a_job_on_thousands_of_devices_with_aliases_loads(load):
    recipe = load(
        "train: {parallel: {data: 64, tensor: &eight 8, pipeline: *eight, expert: 256}}\npool: {nodes: 1024}\n"
        "rollout: {replicas: 512, tensor: *eight, prompts: 4096, samples: 64, max_new_tokens: 262144}"
    )
    assert (recipe.train.parallel.ranks, recipe.rollout.devices(512)) == (4096, 4096)


def test_a_stored_run_beyond_a_limit_opens(load, tmp_path):
    recipe = load()
    wide = recipe.model_copy(update={"pool": recipe.pool.model_copy(update={"nodes": 5000})})
    Run(tmp_path / "run", RunRecord(recipe=wide)).save()
    assert Run.open(tmp_path / "run").recipe.pool.nodes == 5000
