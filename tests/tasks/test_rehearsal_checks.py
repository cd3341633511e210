"""What a rehearsal finds before any engine starts, and the small recipe that it would then run."""

import json
import sys
from pathlib import Path

import pytest

from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.rehearsal.layout import Room
from reprise.flows.recipe_files import read_recipe
from reprise.flows.runtime.rehearsals import rehearsal_summary
from reprise.tasks.base.context import Result
from reprise.tasks.checks.data import RecipeData
from reprise.tasks.checks.full_size import plan_rehearsal
from reprise.tasks.checks.preflight import preflight
from reprise.tasks.rehearsal.reward import CheckReward
from tests.descriptions import STOP, WORDS, describe
from tests.engines.rewards.chat_server import blocks, chat_server, said
from tests.files import write_rows
from tests.tasks.contexts import without_servers
from tests.tasks.test_shipped_recipes import MODELS

ROWS = [{"question": f"say {number}", "answer": number, "unit": "m"} for number in range(300)]


class Project:
    def __init__(self, folder):
        self.folder, self.workspace = folder, Workspace(folder / "workspace")
        self.model = describe(folder / "model", MODELS["qwen3-4b-dapo"] | {"eos_token_id": 151645})
        self.train = write_rows(folder / "train.jsonl", ROWS[:200])
        write_rows(folder / "test.jsonl", ROWS[200:])

    def plan_rehearsal(self, *overrides, name="qwen3-4b-dapo"):
        files = ["model.path=./model", "data.train.path=train.jsonl", "eval.sets.0.path=test.jsonl"]
        return plan_rehearsal(read_recipe(name, [*files, *overrides], self.folder), self.workspace, Room(free_gib=64))

    def try_reward(self, source, *overrides):
        (self.folder / "mine.py").write_text(source)
        rehearsal, small = self.plan_rehearsal(*overrides or ["reward.name=mine.py:score"])
        run = Run(self.workspace.runs / "one", RunRecord(kind="rehearsal", recipe=small, rehearsal=rehearsal))
        environment = Environment(digest="", python=Path(sys.executable), built=False)
        context = without_servers(self.workspace, run)
        context.results["image"] = Result(environment, run.folder, "")
        return CheckReward(context).produce()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    return Project(tmp_path)


@pytest.mark.integration
def test_a_reward_that_raises_is_caught_even_if_only_a_right_answer_gets_that_far(project):
    source = "def score(response, answer):\n    return 1 / 0 if answer in response else 0\n"
    with pytest.raises(InputError, match=r"Row 1 of the train set, .* ZeroDivisionError.*mine\.py, line 2"):
        project.try_reward(source)


@pytest.mark.integration
def test_a_column_that_the_reward_needs_is_missed_far_beyond_the_rows_that_train(project):
    others = [{"question": f"say {number} 1", "answer": 1, "data_source": "other"} for number in range(70)]
    write_rows(project.train, [*ROWS[:130], *others])
    with pytest.raises(InputError, match=r"Row 131 of the train set, .* KeyError: 'unit'"):
        project.try_reward("def score(response, answer, columns):\n    return len(columns['unit'])\n")


@pytest.mark.integration
def test_a_sound_reward_is_told_by_the_right_answers_that_it_accepts(project):
    tried = project.try_reward("def score(response, answer):\n    return response == answer and int(answer) < 200\n")
    assert (tried.rows, tried.answers, tried.rows_accepted, tried.errors) == (16, 64, 8, ())


@pytest.mark.integration
def test_a_judge_accepts_a_gold_with_less_than_full_marks_and_refuses_none_that_a_row_lacks(project):
    write_rows(project.train, [{"question": f"say {number}", "level": number % 3} for number in range(200)])
    with chat_server() as server:
        server.default = lambda _: said('{"score": 9}')
        tried = project.try_reward("", "reward={}", "reward.name=judge", f"reward.url={server.url}", "reward.rubric=Hm")
    assert (tried.rows, tried.rows_without_gold, tried.rows_accepted, tried.errors) == (16, 8, 8, ())
    assert all(int(gold) >= 200 for request in server.received for gold in blocks(request, "reference"))


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{% for m in messages %}{{ m.content }}", r"train\.jsonl, line 1: the model's chat template fails"),
        ("{{ raise_exception('no') if '190' in messages[0].content }}", "line 191: the model's chat template fails"),
        ("{% for m in messages %}<user> {{ m.text }}{% endfor %}<assistant>", "model leaves out the user's message"),
    ],
)
def test_a_broken_chat_template_is_caught(project, template, problem):
    (project.model / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match=problem):
        project.plan_rehearsal()


def test_a_missing_column_is_caught(project):
    with pytest.raises(InputError, match=r"train\.jsonl, line 1: no answer under solution"):
        project.plan_rehearsal("data.train.answer_column=solution")
    write_rows(project.train, [*ROWS[:150], {"question": "say 1"}])
    with pytest.raises(InputError, match=r"train\.jsonl, line 151.*answer"):
        project.plan_rehearsal()


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["train.parallel.tensor=3"], "does not divide the 8 key-value heads"),
        (["rollout.max_new_tokens=50000"], "the model's context is 40960"),
        (["rollout.raw.chunked-prefil-size=1"], "chunked-prefill-size"),
        (["pool.memory_gib=8"], "does not fit"),
        (["pool.kind=existing"], "needs `pool.address`"),
    ],
)
def test_what_the_small_recipe_would_hide_is_checked_at_full_size(project, overrides, problem):
    with pytest.raises(InputError, match=problem):
        project.plan_rehearsal(*overrides)


@pytest.mark.parametrize("name", MODELS)
def test_a_shipped_recipe_shrinks_to_one_that_this_host_can_run(project, name):
    describe(project.model, MODELS[name] | {"rms_norm_eps": 1e-6})
    rehearsal, small = project.plan_rehearsal(name=name)
    original = rehearsal.original

    (Path(small.model.path) / "model.safetensors").touch()
    preflight(small)
    assert (small.pool.accelerator, small.pool.kind) == ("cpu", "local")
    assert (small.algorithm, small.reward) == (original.algorithm, original.reward)
    assert (small.train.backend, small.rollout.backend) == (original.train.backend, original.rollout.backend)
    assert small.train.parallel.model_dump(exclude={"data"}) == original.train.parallel.model_dump(exclude={"data"})
    assert (small.rollout.sync, small.placement) == (original.rollout.sync, original.placement)
    assert small.train.steps * small.rollout.prompts * small.rollout.samples * small.rollout.max_new_tokens < 2000


def test_the_vocabulary_and_the_stop_ids_follow_the_tokenizer(project):
    (twin,) = project.plan_rehearsal()[0].twins
    config = json.loads((twin.folder / "config.json").read_text())
    assert (config["vocab_size"], config["eos_token_id"]) == (len(WORDS), STOP)
    assert twin.notes == ("its config has the stop id 151645, which is no special token of its tokenizer",)


def test_rows_that_are_left_out_do_not_count_among_those_that_train(project):
    too_long = [{"question": f"{'say ' * 50}{number}", "answer": 1} for number in range(100)]
    write_rows(project.train, [*ROWS[:10], *[{"question": "say"}] * 70, *too_long, *ROWS[10:200]])
    _, small = project.plan_rehearsal("data.broken_rows=drop", "data.max_prompt_tokens=40")
    tokenising = DatasetTokenizer(Path(small.model.path), small.data, project.workspace)
    sets, _ = RecipeData.of(small).audited(small.reward, tokenising)
    assert sets["train"].kept.sum() == 64 < small.data.train.limit


def test_nothing_of_the_sites_comes_along_but_what_the_users_functions_need(project):
    project.workspace.root.mkdir()
    site = {
        "pool": {"kind": "kuberay", "environment": {"JUDGE": "strict", "GLOO_SOCKET_IFNAME": "bond0"}},
        "image": {"repository": "registry.example/team/engines", "packages": ["sympy"]},
        "storage": {"uri": "s3://models/runs"},
    }
    (project.workspace.root / "site.yaml").write_text(json.dumps(site))
    _, small = project.plan_rehearsal()
    assert (small.pool.kind, small.pool.environment, small.storage.uri) == ("local", {"JUDGE": "strict"}, None)
    assert small.image.model_dump(exclude_defaults=True) == {"packages": ("sympy",)}

    site["accelerators"] = {"cpu": {"image": {"python": sys.executable}}}
    (project.workspace.root / "site.yaml").write_text(json.dumps(site))
    assert project.plan_rehearsal()[1].image.model_dump(exclude_defaults=True) == {"python": sys.executable}


def test_a_rehearsal_keeps_the_real_staleness_though_it_raises_the_learning_rate(project):
    _, small = project.plan_rehearsal("rollout.max_staleness=null")
    assert small.train.optimizer.learning_rate > 1e-4
    assert small.rollout.staleness_under(small.train) == 1


def phases(sft="", rl=""):
    return f"phases=[{{name: sft, algorithm: {{name: sft}}, {sft}}}, {{name: rl, {rl}}}]"


def test_every_phase_shrinks_with_its_own_data_length_and_layout(project):
    write_rows(project.folder / "shown.jsonl", ROWS[:30])
    sft = "data: {train: {path: shown.jsonl}}, train: {epochs: 50, parallel: {tensor: 4, data: 1, pipeline: 3}}"
    validation = "validation={sets: [{path: train.jsonl, share: 0.2}], patience: 1}"
    rehearsal, small = project.plan_rehearsal(phases(sft, "train: {max_minutes: 600}"), validation)

    (Path(small.model.path) / "model.safetensors").touch()
    preflight(small)  # one tiny model suits both layouts
    first, second = small.each_phase().values()
    assert (first.algorithm.name, first.train.parallel.pipeline, second.algorithm.name) == ("sft", 3, "dapo")
    assert first.data.train.path.endswith("shown.jsonl") and first.train.batch_size == 4
    for each in (first, second):
        assert (each.steps_for(64), each.train.max_minutes, each.validation.patience) == (3, None, None)
        assert each.validation.sets[0].limit == each.eval.sets[0].limit == 8
    run = Run(project.workspace.runs / "one", RunRecord(kind="rehearsal", recipe=small, rehearsal=rehearsal))
    run.folder.mkdir(parents=True)
    run.save()
    summary = rehearsal_summary(run)
    assert not any("Phase" in line for line in summary["proved"])
    for line in ("train.sft", "Phase `sft`. The end by `train.epochs` or `validation.patience`"):
        assert line in "\n".join(summary["not_proved"])
    assert {"key": "phases.0.train.epochs", "before": 50, "after": None} in summary["changed"]


@pytest.mark.parametrize(
    ("sft", "problem"),
    [
        ("train: {epochs: 1, optimizer: {warmup_steps: 20}}", "the decay is to end at step 13"),
        ("data: {train: {response_column: solution}}", "solution"),
    ],
)
def test_an_earlier_phase_is_checked_at_full_size(project, sft, problem):
    with pytest.raises(InputError, match=f"In the phase `sft`: .*{problem}"):
        project.plan_rehearsal(phases(sft))


@pytest.mark.integration
def test_each_phases_reward_is_tried_on_the_rows_that_it_would_grade(project):
    source = "def score(response, answer):\n    return 1 / 0\n"
    with pytest.raises(InputError, match=r"In the phase `one`: .*ZeroDivisionError"):
        project.try_reward(source, "phases=[{name: one, reward: {name: 'mine.py:score'}}, {name: two}]")
    assert project.try_reward(source, phases("reward: {name: 'mine.py:score'}")).rows == 16
