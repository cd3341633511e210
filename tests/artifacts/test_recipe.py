from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import all_keys, description_of
from reprise.artifacts.recipe.load import load_recipe, override_recipe
from tests.files import SAVED_AS

SMALLEST = """\
model: {path: some/model}
data:
  train: {path: café.jsonl}
eval: {sets: [{path: test.jsonl}]}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, more=""):
        (tmp_path / "recipe.yaml").write_text(SMALLEST + more)
        return load_recipe(tmp_path / "recipe.yaml", overrides, Path("/elsewhere"))

    return load


def test_paths_start_from_the_file_and_overrides_from_the_working_directory(load, tmp_path):
    recipe = load("eval.sets.1.path=other.jsonl")
    assert recipe.data.train.path == str(tmp_path / "café.jsonl")
    assert [each.path for each in recipe.eval.sets] == [str(tmp_path / "test.jsonl"), "/elsewhere/other.jsonl"]
    assert recipe.model.path == "some/model"
    (tmp_path / "some/model").mkdir(parents=True)
    assert load().model.path == str(tmp_path / "some/model")


@pytest.mark.parametrize(
    ("written", "path", "title"),
    [
        ("openai/gsm8k", "hf:openai/gsm8k", "openai/gsm8k"),
        ("hf:sums/a", "hf:sums/a", "sums/a"),
        ("sums/later", "{}/sums/later", "later"),
        ("gone/a.jsonl.gz", "{}/gone/a.jsonl.gz", "a"),
        ("gone/*.csv", "{}/gone/*.csv", "gone"),
        ("sums/part-*", "{}/sums/part-*", "part"),
    ],
)
def test_a_hub_name_is_told_from_a_path(load, tmp_path, written, path, title):
    (tmp_path / "sums").mkdir()
    source = override_recipe(load(), [f"data.train.1.path={written}"], tmp_path).data.sources[1]
    assert (source.path, source.title) == (path.format(tmp_path), title)


def test_one_source_is_a_list_of_one_and_the_other_way_round(load):
    assert load("data.train.0.limit=3").data.sources == load("data.train.limit=3").data.sources
    assert load("data.train=[{path: a.csv}]", "data.train.limit=3") == load("data.train={path: a.csv, limit: 3}")
    mix = load("data.train.weight=2", "data.train.1={path: b.csv, weight: 0.5}", "data.template_options.think=no")
    assert override_recipe(mix, [], Path("/")) == mix and mix.data.template_options["think"] is False
    with pytest.raises(InputError, match=r"as in data\.train\.0\.path"):
        override_recipe(mix, ["data.train.path=c.csv"], Path("/"))


@pytest.mark.parametrize("variant", SAVED_AS)
def test_reads_a_file_however_it_was_saved(load, tmp_path, variant):
    expected = load()
    (tmp_path / "saved.yaml").write_bytes(SAVED_AS[variant](SMALLEST))
    assert load_recipe(tmp_path / "saved.yaml", [], tmp_path) == expected


@pytest.mark.parametrize("text", ["Answer: briefly", "025", "no", "[a] {{ b }} # c", "x=y"])
def test_text_in_an_override_stays_as_written(load, text):
    assert load(f"data.system_prompt={text}").data.system_prompt == text


def test_values_take_the_type_of_their_key(load):
    recipe = load(
        "train.steps=7",
        "image.packages=[a==1, b]",
        "eval.sets.0.limit=null",
        more="train: {optimizer: {learning_rate: 2e-5}}\npromote: {name: 025}\nrollout:\n  # samples: 4\n",
    )
    assert (recipe.train.steps, recipe.train.optimizer.learning_rate) == (7, 2e-5)
    assert (recipe.promote.name, recipe.image.packages, recipe.eval.sets[0].limit) == ("025", ("a==1", "b"), None)


def test_null_restores_the_default(load):
    assert load("train.steps=null", more="train: {steps: 3}") == load()


def test_a_stored_recipe_takes_overrides_and_keeps_the_rest(load):
    assert override_recipe(load("seed=3"), ["train.steps=5"], Path("/")) == load("seed=3", "train.steps=5")


@pytest.mark.parametrize(
    ("override", "more", "message"),
    [
        ("train.stpes=1", "", "Unknown key `train.stpes`. Did you mean `train.steps`?"),
        ("seed=1", "train: {learning_rate: 1}", "Did you mean `train.optimizer.learning_rate`?"),
        ("seed=1", "rolout: {samples: 2}", "Did you mean `rollout`?"),
        ("eval.sets.0.pth=x", "", "Did you mean `eval.sets.0.path`?"),
        ("data.train.pth=x", "", "Did you mean `data.train.path`?"),
        ("data.train=[{path: a.csv}, {path: b.csv, wieght: 1}]", "", "Did you mean `data.train.1.weight`?"),
        ("data.train.1={path: b.csv, weight: 1}", "", "only some sources have a `weight`"),
        ("data.train.weight=0", "", "`data.train.weight` is '0'"),
        ("data.train={path: *.csv}", "", "Put the glob or the template in quotes"),
        ("data.train={path: a.csv, prompt_template: {Body}}", "", "needs quotes"),
        ("seed=1", "train:\n  steps:\xa03", "no-break space"),
        ("data.train=[]", "", "the list is empty"),
        ("data.train=a.csv", "", "`data.train` is a section, not 'a.csv'. Write it as {path: ...}"),
        ("data.train.split=test", "", "choose among the files of a folder"),
        ("pool.zzzzzzzz=1", "", "The keys of `pool` are: kind, accelerator"),
        ("seed=1", "train.steps: 3", "is written as nested keys"),
        ("image.packages=[--index-url=x]", "", "is not a pip requirement"),
        ("image.packages.0=a @ https://me:hunter2@host.example/a.whl", "", "put them in ~/.netrc"),
        ("data.train.path=https://me:hunter2@host.example/a.jsonl?t=hunter2", "", "a.jsonl is a URL"),
        ("train.steps", "", "Write KEY=VALUE"),
        ("train.steps=many", "", "`train.steps` is 'many'"),
        ("train.steps=0", "", "greater than or equal to 1"),
        ("rollout.temperature=nan", "", "finite"),
        ("train.backend=deepspeed", "", "should be 'megatron' or 'fsdp'"),
        ("model=gpt2", "", "`model` is a section, not 'gpt2'. Write it as {path: ...}"),
        ("eval.sets.3.path=x", "", "The next free index is 1"),
        ("eval.sets.1.path=a/test.json", "", "two sets are called 'test'"),
        ("eval.sets.1.name=x", "", "`eval.sets.1.path` is missing"),
        ("seed=1", "model: {path: other}", "line 5: `model` is given twice"),
        ("seed=1", "train:\n\tsteps: 1", "Indent with spaces"),
    ],
)
def test_a_mistake_is_named_with_its_fix(load, override, more, message):
    with pytest.raises(InputError) as raised:
        load(override, more=more)
    assert message in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_all_mistakes_in_a_file_are_listed_at_once(load):
    with pytest.raises(InputError) as raised:
        load(more="seed: x\ntrain: {step: 1}\nrollout: {samples: 0}")
    assert len(str(raised.value).splitlines()) == 3


def test_every_key_and_section_is_described_and_a_subclass_has_its_own_words():
    assert [key for key, _ in all_keys() if not description_of(key).endswith(".")] == []
    assert "partial rollout" in description_of("rollout.max_staleness")
    assert description_of("eval.sets.0.path") == description_of("data.train.path")
    assert description_of("eval.sets.0.name") != description_of("data.train.name")


@pytest.mark.parametrize(
    ("overrides", "staleness"),
    [
        ([], 1),
        (["train.optimizer.learning_rate=5e-6"], 1),
        (["train.optimizer.learning_rate=1e-5"], 0),
        (["train.optimizer.learning_rate=1e-5", "rollout.max_staleness=1"], 1),
        (["rollout.max_staleness=0"], 0),
        (["phases=[{name: fast, train: {optimizer: {learning_rate: 1e-5}}}]"], 0),
        (["phases=[{name: fast, train: {optimizer: {learning_rate: 1e-5}}}]", "rollout.max_staleness=1"], 1),
    ],
)
def test_training_is_on_policy_at_a_high_learning_rate_unless_the_recipe_says_otherwise(load, overrides, staleness):
    recipe = load(*overrides).resolved()
    assert recipe.rollout.staleness_under(recipe.train) == staleness
