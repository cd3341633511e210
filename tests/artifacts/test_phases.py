import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.flows.recipe_files import read_recipe

PLAIN = "model: {path: m}\ndata: {train: {path: train.jsonl}}\neval: {sets: [{path: test.jsonl}]}\n"
PHASED = f"""{PLAIN}
algorithm: {{name: dapo, kl: {{coefficient: 0.1}}}}
train: {{steps: 40, updates_per_step: 2, micro_batch_tokens: 99}}
placement: {{reference: {{devices: 1}}}}
phases:
  - {{name: warm, algorithm: {{name: sft}}, train: {{epochs: 2}}, data: {{train: {{path: worked.jsonl}}}}}}
  - {{name: rl, train: {{raw: {{a: b}}}}, rollout: {{episode: "tools.py:play"}}}}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(text, *overrides):
        (tmp_path / "recipe.yaml").write_text(text)
        return read_recipe(str(tmp_path / "recipe.yaml"), overrides, tmp_path / "elsewhere")

    return loaded


def test_a_phase_takes_what_it_does_not_set_and_sft_nothing_that_is_for_rl(load, tmp_path):
    warm, rl = load(PHASED).each_phase().values()
    assert (warm.train.micro_batch_tokens, rl.train.micro_batch_tokens) == (99, 99)
    assert (warm.steps_for(800), rl.steps_for(800)) == (100, 40)
    assert (warm.algorithm.kl.coefficient, warm.train.updates_per_step, warm.placement.reference.devices) == (
        None,
        1,
        0,
    )
    assert (rl.algorithm.name, rl.algorithm.kl.coefficient, rl.train.updates_per_step) == ("dapo", 0.1, 2)
    assert (warm.train.optimizer.decay, rl.train.optimizer.decay) == ("linear", "constant")
    assert (warm.train.optimizer.learning_rate, rl.train.optimizer.learning_rate) == (2e-5, 1e-6)
    assert (warm.data.train.path, rl.rollout.episode) == (f"{tmp_path}/worked.jsonl", f"{tmp_path}/tools.py:play")


def test_rls_default_reaches_an_sft_phase_where_the_user_has_written_it(load, tmp_path):
    recipe = load(PHASED, "train.optimizer.decay=constant", "train.optimizer.learning_rate=1e-6")
    optimizer = override_recipe(recipe, [], tmp_path).phase(0).train.optimizer
    assert (optimizer.decay, optimizer.learning_rate) == ("constant", 1e-6)


@pytest.mark.parametrize("text", [PLAIN, PHASED, PLAIN + "algorithm: {name: sft}"])
@pytest.mark.parametrize("override", ["algorithm={name: sft}", "algorithm={name: grpo}", "train.lora.rank=8", "seed=1"])
def test_a_retry_gets_the_defaults_that_a_new_run_would(load, tmp_path, text, override):
    assert override_recipe(load(text), [override], tmp_path) == load(text, override)


def test_a_stored_run_has_the_same_phases_and_reads_each_from_its_snapshot(load, tmp_path):
    recipe = load(PHASED)
    record = RunRecord.model_validate_json(RunRecord(recipe=recipe).model_dump_json())
    assert Run(tmp_path, record).recipe.each_phase() == recipe.each_phase()
    record.snapshots = {each.selection: tmp_path / "copies" / f"{each.title}.jsonl" for each in recipe.sources}
    assert {each.path for each in Run(tmp_path, record).recipe.sources} == set(map(str, record.snapshots.values()))


def test_from_a_phase_trains_that_one_and_the_later_ones_again(load, tmp_path):
    run = Run(tmp_path, RunRecord(recipe=load(PHASED)))
    run.revise([], tmp_path, "rl")
    assert [run.times_forced("train", name) for name in ("warm", "rl")] == [0, 1]


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("", 100),
        ("algorithm.name=sft", 19),
        ("train.epochs=0.5", 7),
        ("train.epochs=1 train.steps=5", 5),
        ("train.max_minutes=3", NO_STEP_LIMIT),
        ("algorithm.name=sft train.epochs=1.1 train.batch_size=10", 11),
    ],
)
def test_the_length_on_a_hundred_rows(load, overrides, steps):
    assert load(PLAIN, *overrides.split()).steps_for(100) == steps


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (PHASED, "phases.0.train.epoch=1", "Did you mean `train.epochs`"),
        (PHASED, "phases.1.train.steps=0", "In the phase `rl`: `train.steps` is"),
        (PHASED, "phases.1.name=warm", "two phases are called `warm`"),
        (PHASED, "phases.0.name=../x", "needs a `name`"),
        (PHASED, "phases.0.model.path=x", "move it to the top"),
        (PHASED, "phases.1.train.steps=3 train.steps=5", r"phases\.1\.train\.steps=VALUE"),
        (PLAIN, "train.batch_size=4", "is for `sft`"),
        (PLAIN, "algorithm.name=sft eval.every=4", "needs a generator"),
        (PLAIN, "validation.patience=2", "nothing to score"),
    ],
)
def test_mistakes_are_named(load, text, overrides, message):
    with pytest.raises(InputError, match=message):
        load(text, *overrides.split())
