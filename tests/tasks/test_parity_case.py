"""What a comparison refuses and fixes. The runs have the real stages' records, and made-up results."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.manifests import MANIFEST, Manifest, output_digests
from reprise.artifacts.formats.outputs import Environment, Scores, SetScore, Trained
from reprise.artifacts.formats.parity import Margins
from reprise.artifacts.formats.rollouts import TRAINED, Sample, SampleFiles, to_table
from reprise.artifacts.store.runs import Run, RunRecord, StageStatus
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.parity.sides import own_set_up
from reprise.flows.cli.parity import read_margins
from reprise.flows.comparison.inputs import ComparisonInputs
from reprise.flows.parity import side_recipes
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.base.context import Result
from reprise.tasks.base.eval_plan import EvalInputs
from reprise.tasks.check import Check
from reprise.tasks.convert import Convert
from reprise.tasks.evaluate import Candidate, Evaluate
from reprise.tasks.pool import Pool
from reprise.tasks.train import Train
from tests.flows.user import User
from tests.tasks.contexts import without_servers

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment
REWARDS = {1: (0.0, 0.0), 2: (0.0, 1.0)}
PHASES = "phases=[{name: sft, algorithm: {name: sft}}, {name: rl}]"


def scores_of(accuracy):
    measures = {"accuracy_low": 0, "accuracy_high": 1, "pass_at": {}, "majority": None, "cut_off": 0, "failed": 0}
    known = {"name": "test", "rows": 30, "samples": 1, "answers": "", "conditions": "", "baseline": 0.1}
    return Scores(sets=(SetScore(accuracy=accuracy, **known, **measures),))


class Runs:
    def __init__(self, user):
        self.user, self.workspace, self._checked = user, Workspace(user.workspace), None

    def finish(self, name, *overrides, rate=0.01, resume_from=None, ending=""):
        recipe = read_recipe("recipe.yaml", ["train.steps=2", *overrides], self.user.folder)
        run = Run(self.workspace.runs / name, RunRecord(recipe=recipe))
        context = without_servers(self.workspace, run)
        self._checked = checked = self._checked or Result(Check(context).produce(), run.folder, digest="")
        pool = Pool(context, Environment(digest="image", python="python", built=False))
        for number, own in enumerate(context.for_each_phase()):
            train = Train(own, pool, checked)
            attempt = Attempt.numbered(train.logs, 1)
            attempt.folder.mkdir(parents=True)
            with patch("reprise.tasks.base.prefect_ui.get_run_logger"):
                train.job().model_copy(update={"resume_from": resume_from}).write(attempt.spec)
            for step, rewards in REWARDS.items():
                attempt.events.metrics(step, {"reward": 0.5, "reward_with_filtered": step / 10, "learning_rate": rate})
                samples = [Sample(step, 0, name, "", "", reward, False, [1], [2], [-1.0], [0]) for reward in rewards]
                SampleFiles(train.folder).write(TRAINED, step, to_table(samples))
            trained = Trained(checkpoint="", step=2, precision=recipe.model.precision, ending=ending)
            self._complete(train, trained)
            convert = Convert(own, pool, checked.output.model, Result(trained, train.folder, f"{name}{number}"))
            (export := convert.folder / "model").mkdir(parents=True, exist_ok=True)
            (export / "weights").write_text(name)
            model = Candidate(export, self._complete(convert, trained).digest)
            self._complete(Evaluate(own, pool, EvalInputs(checked, [], "float32"), model), scores_of(0.6 + number / 10))
            start = checked.output.model.model_copy(update=model._asdict())
            checked = replace(checked, output=checked.output.model_copy(update={"model": start}))
        run.save()
        return train.folder

    def _complete(self, stage, output):
        files = output_digests(stage.folder, self.workspace.digests)
        facts = {"stage": stage.title, "fingerprint": stage.fingerprint, "metrics": {}, "code": "", "finished": 0}
        manifest = Manifest(reads=stage.inputs, output=output.model_dump(), files=files, **facts)
        manifest.write(stage.folder / MANIFEST)
        stage.context.run.record.progress.stages[stage.title] = StageStatus(
            state="completed", fingerprint=stage.fingerprint
        )
        return manifest

    def case(self, first, second, **margins):
        return ComparisonInputs(self.workspace, [first.split(), second.split()], Margins(**margins))


@pytest.fixture
def runs(tmp_path, tiny_models):
    runs = Runs(User(tmp_path, shutil.copytree(tiny_models / "qwen3", tmp_path / "model")))
    runs.first = runs.finish("a0")
    return runs


def test_sides_may_differ_in_their_set_up_and_the_batch_is_the_first_that_teaches(runs):
    runs.finish("a1", "seed=1", "train.save_every=1")
    runs.finish("b0", "train.backend=fsdp", "model.precision=bfloat16", "pool.environment.X=1", "rollout.replicas=2")
    case = runs.case("a1 a0", "b")
    assert [(each.run, each.rewards) for each in case.first] == [("a0", [0.1, 0.2]), ("a1", [0.1, 0.2])]
    assert read_table(case.batch).select(["prompt", "reward"]).to_pydict() == {"prompt": ["a0"] * 2, "reward": [0, 1]}


@pytest.mark.parametrize(
    "override",
    ["train.optimizer.learning_rate=0.1", "algorithm.name=rloo", "reward.pattern=8", "eval.sets.0.samples=2"],
)
def test_runs_of_two_recipes_are_refused(runs, override):
    runs.finish("b0", override)
    with pytest.raises(InputError, match=f"Runs a0 and b0 are not of one recipe: .*`{override.partition('.')[0]}\\."):
        runs.case("a0", "b0")
    assert not (runs.workspace.root / "comparisons").exists()


def test_runs_that_would_count_twice_or_mix_set_ups_are_refused(runs):
    runs.finish("again")
    runs.finish("b1", "seed=1", "pool.environment.X=1")
    runs.finish("slower", rate=0.001)
    for first, second, message in [
        ("a0", "a0", "a0 is named twice"),
        ("b b1", "a0", "b1 is named twice"),
        ("b1", "a0 again", "repeat the seed 0"),
        ("a0 b1", "again", "two set-ups: `pool.environment.X` was not set and is 1"),
        ("a0", "slower", "learning rates"),
        ("a0", "none", "There is no run `none`"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.case(first, second)


def test_a_run_that_is_unfinished_or_moved_on_the_way_is_refused(runs):
    before = runs.finish("b0")
    runs.finish("b0", "train.parallel.data=2", resume_from=before / "checkpoints/step-000001")
    with pytest.raises(InputError, match="b0 changed its set-up on the way"):
        runs.case("a0", "b0")
    run = runs.workspace.find_run("b0")
    run.record.progress.stages["evaluate"].state = "failed"
    run.save()
    with pytest.raises(InputError, match="b0 has not finished its evaluate stage"):
        runs.case("a0", "b0")


def test_the_fixed_batch_needs_rollouts_and_the_starting_weights(runs):
    runs.finish("b0")
    shutil.rmtree(runs.first / TRAINED)
    with pytest.raises(InputError, match="rollouts are gone"):
        runs.case("a0", "b0")
    assert runs.case("b0", "a0").batch.exists()
    with (runs.user.folder / "model/model.safetensors").open("ab") as weights:
        weights.write(b" ")
    with pytest.raises(InputError, match="no longer holds the model"):
        runs.case("b0", "a0")


def test_after_an_earlier_phase_both_sides_take_the_batch_at_one_runs_weights(runs):
    runs.finish("c0", PHASES)
    runs.finish("c1", PHASES, "seed=1")
    runs.finish("d0", PHASES, "train.backend=fsdp")
    case = runs.case("c1 c0", "d0")
    assert [(each.folder / "weights").read_text() for each in case.models] == ["c0", "c0"]
    assert [(each.scores["test"].baseline, each.scores["test"].accuracy) for each in case.second] == [(0.6, 0.7)]

    runs.finish("e0", PHASES, "phases.0.train.batch_size=2")
    for other, message in [("e0", "`phases.0.train.batch_size` was 16 and is 2"), ("a0", "not of one recipe")]:
        with pytest.raises(InputError, match=message):
            runs.case("c0", other)
    shutil.rmtree(case.models[0].folder)
    with pytest.raises(InputError, match="no longer holds the model that the last phase of run c0 started from"):
        runs.case("c0", "d0")


def test_runs_without_a_whole_reward_curve_are_refused(runs):
    runs.finish("sft", "algorithm.name=sft")
    runs.finish("timed", PHASES, "phases.0.train.max_minutes=5")
    runs.finish("early", ending="it has not improved")
    for run, message in [("sft", "ends with `sft`"), ("timed", "phases.0.train.max_minutes=null"), ("early", "early")]:
        with pytest.raises(InputError, match=f"Run {run} .*{message}"):
            runs.case("a0", run)


def test_a_run_from_before_phases_and_validation_compares_with_a_new_one(runs):
    manifest = Manifest.read(file := runs.finish("b0", "train.backend=fsdp") / MANIFEST)
    new = ("validation", "may_keep_the_start", "train.max_minutes", "rollout.stop")
    reads = {key: value for key, value in manifest.reads.items() if key not in new}
    manifest.model_copy(update={"reads": reads}).write(file)
    case = runs.case("a0", "b0")
    assert own_set_up(case.first, case.second) == {"train.backend": "megatron"}


def test_margins_stay_once_there_is_a_verdict(runs):
    runs.finish("b0")
    runs.case("a0", "b0", reward=0.2)
    runs.case("a0", "b0", reward=0.1).comparison.verdict.touch()
    assert runs.case("b0", "a0").terms.margins.reward == runs.case("a0", "b0", reward=0.1).terms.margins.reward == 0.1
    with pytest.raises(InputError, match=r"are fixed: .*reward=0\.1"):
        runs.case("b0", "a0", reward=0.05)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["rewards=0.1"], "no margin `rewards`. Use one of: logprobs"),
        (["0.1"], "no margin `0.1`"),
        (["accuracy=5"], "less than 1"),
        (["reward=0"], "greater than 0"),
        (["reward=inf"], "finite"),
        (["reward=1", "reward=2"], "twice"),
    ],
)
def test_a_bad_margin_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        read_margins(given)


def test_the_deployment_refuses_before_its_first_run(runs):
    def recipes(second, seeds=(0, 1, 2), both=()):
        return side_recipes("recipe.yaml", [both, [*both, *second]], seeds, runs.user.folder)

    fsdp = ["train.backend=fsdp"]
    assert [each.train.backend for each in recipes([*fsdp, "pool.timeout_seconds=99"])] == ["megatron", "fsdp"]
    patient = [PHASES, "validation={sets: [{path: test.jsonl}], patience: 2}"]
    assert [each.validation.patience for each in recipes(fsdp, both=patient)[1].each_phase().values()] == [2, None]
    for arguments, message in [
        ((["train.epochs=1"],), "not of one recipe: `train.epochs`"),
        ((["phases.0.train.epochs=1"], [0], [PHASES]), "not of one recipe: `phases.0.train.epochs`"),
        ((fsdp, [0], ["algorithm.name=sft"]), "ends with `sft`"),
        ((fsdp, [0], ["train.max_minutes=5"]), "set train.max_minutes=null"),
        ((["train.steps=3"],), "not of one recipe: `train.steps` was 60 and is 3"),
        (([],), "two sides are the same"),
        ((["seed=1"],), "Give `seeds`"),
        ((fsdp, []), "`seeds` is empty"),
        ((fsdp, [0, 1, 0]), "repeat the seed 0"),
        ((fsdp, [0, 1, -1]), "`seed` is '-1'"),
        ((fsdp, [0], ["model.start_from=champion"]), "champion could change"),
        ((["train.parallel.tensor=3"],), "The nearest that does is 2"),
    ]:
        with pytest.raises(InputError, match=message):
            recipes(*arguments)
