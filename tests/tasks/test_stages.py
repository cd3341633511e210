"""What the check stage finds, and which changes reach the train stage. Neither needs a server."""

import shutil

import pytest

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import Journal
from reprise.flows.recipe_files import read_recipe
from reprise.tasks import train as train_module
from reprise.tasks.base.context import Result
from reprise.tasks.check import Check
from reprise.tasks.checks import preflight
from reprise.tasks.pool import Pool
from reprise.tasks.train import Train
from tests.engine_pytest import engine_python
from tests.files import write_rows
from tests.flows.user import User
from tests.tasks.contexts import without_servers

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment


def new_project(root, tiny_models):
    user = User(root, shutil.copytree(tiny_models / "llama", root / "model"))
    user.use_reward("math")
    return user.folder


@pytest.fixture
def folder(tmp_path, tiny_models):
    return new_project(tmp_path, tiny_models)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory, tiny_models):
    """For tests that only give overrides. They share its tokenised rows."""
    return new_project(tmp_path_factory.mktemp("project"), tiny_models)


@pytest.fixture(scope="module")
def plain_training(unchanged):
    stage = train(unchanged)
    return stage.fingerprint, stage.lineage


def check(folder, *overrides, from_stage=None):
    run = Run(folder / "run", RunRecord(recipe=read_recipe("recipe.yaml", [], folder)))
    run.revise(overrides, folder, from_stage)
    return Check(without_servers(Workspace(folder), run))


def train(folder, *overrides, from_stage=None):
    checking = check(folder, *overrides, from_stage=from_stage)
    pool = Pool(checking.context, Environment(digest="image", python=engine_python(), built=False))
    return Train(checking.context, pool, Result(checking.produce(), checking.folder, digest=""))


@pytest.mark.parametrize(("budget", "left"), [("null", ", about 29 min left"), ("5", "")])
def test_a_step_says_how_long_is_left_unless_a_time_budget_may_end_the_run(unchanged, budget, left):
    stage, lines = train(unchanged, f"train.max_minutes={budget}"), []
    stage.log_info = lines.append
    values = {"reward": 0.5, "length": 3, "cut_off": 0, "skipped_updates": 0, "loss": 0.1, "grad_norm": 1}
    for step in (1, 2):
        stage.on_metrics(Event(kind="metrics", step=step, time=30 * step, values=values))
    figures = "reward 0.50, response length 3, 0% cut off"
    assert lines == [f"step 1/60: {figures}", f"step 2/60: {figures}{left}"]


def test_clean_data_gets_no_warning(folder):
    inputs = check(folder).produce()
    assert (inputs.warnings, inputs.train.rows, inputs.eval[0].rows, inputs.model.stop_ids) == ((), 50, 30, (1,))


def test_training_loses_what_evaluation_has_and_evaluation_loses_nothing(folder):
    questions = ["Say  10", "say 70", "say 70", "say 1 2 3"]
    write_rows(folder / "test.jsonl", [{"question": question, "answer": 7} for question in questions])
    # The template adds three tokens, and they count.
    stage = check(folder, "data.max_prompt_tokens=6", "data.duplicates=drop")
    inputs = stage.produce()
    assert [prompt.row for prompt in read_prompts(stage.folder / inputs.eval[0].file)] == [0, 1, 2, 3]
    assert [prompt.row for prompt in read_prompts(stage.folder / inputs.train.file)] == list(range(1, 50))
    assert "1 row overlaps with the test set. Such rows are left out of training." in inputs.warnings[0]
    metrics = stage.metrics(inputs)
    assert (metrics["eval/test/tokens/max"], metrics["train/problems/overlap"], metrics["train/rows"]) == (7, 1, 49)


@pytest.mark.parametrize("scoring", ["eval.every=2", "eval.early_baseline=true", "validation.sets.0.path=long.jsonl"])
def test_generators_that_score_during_training_have_room_for_the_longest_prompt(folder, scoring):
    write_rows(folder / "long.jsonl", [{"question": "1 " * 97, "answer": 7}])
    evaluated = [] if "validation" in scoring else ["eval.sets.0.path=long.jsonl"]
    stage = train(folder, "data.max_prompt_tokens=6", "eval.early_baseline=false", scoring, *evaluated)
    stage.folder.mkdir(parents=True)
    assert stage.job().context_tokens == 100 + 3


@pytest.mark.parametrize(
    ("words", "overrides", "message"),
    [
        (300, ["eval.sets.0.path=long.jsonl"], "the model's context is 256.*`eval.max_new_tokens`"),
        (100, ["eval.sets.0.path=long.jsonl", "rollout.cache_tokens=64"], "`rollout.cache_tokens` is 64.*raise that"),
        (300, ["validation.sets.0.path=long.jsonl"], "the model's context is 256.*`rollout.max_new_tokens`"),
        (300, ["validation.sets.0.path=long.jsonl", "algorithm.name=sft"], "the model's context is 256"),
    ],
)
def test_a_held_out_row_that_cannot_fit_is_named(folder, words, overrides, message):
    write_rows(folder / "long.jsonl", [{"question": "1 " * each, "answer": 7} for each in (1, words)])
    with pytest.raises(InputError, match=f"long: 1 row needs.*{message}.*long.jsonl, line 2"):
        check(folder, *overrides).produce()


def test_drafts_of_the_baseline_are_kept_apart_for_each_set_of_questions(folder):
    def baselines(*overrides):
        return train(folder, *overrides)._missing_baselines()

    changes = ["seed=0", "eval.max_new_tokens=5", "eval.sets.0.samples=2", "eval.sets.0.limit=9"]
    assert len({train(folder, change).folder for change in changes}) == 1
    assert len({baselines(change)["float32"].output for change in changes}) == len(changes)
    assert len({job.output for job in baselines("model.precision=auto").values()}) == 2
    assert baselines("rollout.backend=vllm")["float32"].sets[0].baseline != baselines()["float32"].sets[0].baseline
    assert not baselines("eval.early_baseline=false") and not baselines("placement.colocate=true")
    write_text(baselines()["float32"].sets[0].baseline, "known")
    assert not baselines()


def test_a_mix_reaches_the_job_with_its_weights_sources_and_columns(folder):
    (folder / "more.csv").write_text("question,answer,level\nsay 1,,0\nsay 2,7,hard\n")
    mix = "data.train.weight=3", "data.train.1={path: more.csv, weight: 1}", "data.broken_rows=drop"
    stage = train(folder, *mix)
    stage.folder.mkdir(parents=True)
    job = stage.job()
    prompts = read_prompts(job.prompts)
    assert [(part.rows, part.weight) for part in job.parts] == [(50, 3), (1, 1)]
    assert [(each.row, each.source, each.columns) for each in prompts[49:]] == [
        (49, "train", "{}"),
        (51, "more", '{"level":"hard"}'),
    ]
    assert train(folder, *mix, "data.train.1.weight=2").lineage != stage.lineage
    (folder / "more.csv").write_text("question,answer,level\nsay 1,,0\nsay 2,7,easy\n")
    assert train(folder, *mix).lineage != stage.lineage


def test_mlflow_gets_each_source_of_a_mix_as_a_data_set(folder, monkeypatch):
    monkeypatch.setattr(Check, "log_warning", lambda *_: None)
    monkeypatch.setattr(Check, "log_info", lambda *_: None)
    write_rows(folder / "more.jsonl", [{"question": "say 1", "answer": 7}])
    stage = check(folder, "data.train.1.path=mo*.jsonl")
    stage.report(stage.produce())
    logged = {
        name: (facts["source"], facts["use"])
        for entry, _ in Journal(stage.context.run.folder).read()
        for name, facts in entry.values.items()
    }
    assert logged == {
        "train/0": (f"{folder}/train.jsonl", "training"),
        "train/1": (f"{folder}/mo*.jsonl", "training"),
        "eval/test": (f"{folder}/test.jsonl", "evaluation"),
    }


def test_a_run_that_only_evaluates_needs_no_training_data(folder):
    stage = check(folder, "data.train.path=gone.jsonl")
    stage.context.run.record.kind = "evaluate"
    assert [(each.name, each.rows) for each in stage.produce().sets] == [("test", 30)]


def test_a_broken_row_beyond_those_that_the_preflight_tries_is_refused_too(folder, monkeypatch):
    monkeypatch.setattr(preflight, "_ROWS_TRIED", 1)
    write_rows(folder / "train.jsonl", [{"question": "say 1", "answer": answer} for answer in (7, None)])
    with pytest.raises(InputError, match=r"1 row is broken.*train\.jsonl, line 2"):
        check(folder).produce()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.max_prompt_tokens=4", "train: 50 rows have more than 4 tokens"),
        ("rollout.cache_tokens=8", "cache_tokens` is 8"),
    ],
)
def test_refuses_lengths_that_cannot_work(folder, override, message):
    with pytest.raises(InputError, match=message):
        check(folder, override).produce()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["reward.name=maths"], "Use one of math, exact"),
        (["rollout.tensor=[1, 3]"], "`rollout.tensor` is 3.*nearest that does is 2"),
        (["rollout.tensor=4", "pool.nodes=2"], "must be on one node"),
        (["rollout.replicas=2", "placement.colocate=true"], "only the trainer's 1"),
        (["rollout.tensor=2", "pool.nodes=2", "train.parallel.data=2", "placement.colocate=true"], "on one node"),
        (["train.parallel.tensor=2", "pool.nodes=3"], "tensor-parallel group must be on one node"),
        (["pool.device=910b"], "no model of `cpu`"),
        (["train.raw.bucket_sise=1"], "Did you mean `bucket_size`"),
        (["train.raw.moe_grouped_gemm=true"], "no setting that Megatron takes on `cpu`. Those are: batch_p2p"),
        (["train.raw.tensor-model-parallel-size=2"], "Use `train.parallel.tensor`"),
        (["train.raw.recompute_num_layers=2"], "no effect without `train.recompute: full`"),
        (["train.raw.bias_dropout_fusion=maybe"], "is 'maybe'. Input should be a valid boolean"),
        (["train.raw.recompute_modules=[moe]", "train.recompute=selective"], "which this model lacks"),
        (["train.raw.num_layers_in_last_pipeline_stage=9", "train.parallel.pipeline=2"], "layers for 1 other"),
        (["rollout.raw.no-such-flag=1"], "no-such-flag"),
        (["pool.environment.SGLANG_RETURN_ORIGINAL_LOGPROB=1"], "needs to set itself"),
        (["recovery.generator_timeout_seconds=200"], "leaves no time"),
        (["placement.reference.devices=1"], "would have no work"),
        (["placement.old_policy.devices=1", "train.updates_per_step=2"], "would have no work"),
        (["placement.reference={devices: 3, tensor: 2}", "algorithm.kl.coefficient=1"], "Set it to 2"),
        (["placement.reference={devices: 3, pipeline: 3}", "algorithm.kl.coefficient=1"], "reference.pipeline` is 3"),
    ],
    ids=str,
)
def test_refuses_roles_that_cannot_work(unchanged, overrides, message):
    with pytest.raises(InputError, match=message):
        check(unchanged, *overrides).produce()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("chat_template.jinja", None, "has no chat template"),
        ("chat_template.jinja", "{{ raise_exception('no') }}", "line 1: the model's chat template fails: no"),
        ("model.safetensors", "cut", "is damaged"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_refuses_a_broken_model(folder, file, content, message):
    (folder / "model" / file).unlink()
    if content:
        (folder / "model" / file).write_text(content)
    with pytest.raises(InputError, match=message):
        check(folder).produce()


@pytest.mark.parametrize(
    ("override", "effect"),
    [
        ("eval.sets.0.limit=5", "reused"),
        ("promote.min_gain=0.1", "reused"),
        ("storage.uri=s3://bucket/team", "reused"),
        ("recovery.cancel_seconds=1", "reused"),
        ("pool.timeout_seconds=9", "reused"),
        ("alarms.collapse_share=0.9", "reused"),
        ("recovery.trainer_restarts=9", "reused"),
        ("reward.timeout_seconds=9", "reused"),
        ("algorithm.dynamic_sampling.window=9", "reused"),
        ("train.steps=99", "resumed"),
        ("rollout.replicas=2", "resumed"),
        ("rollout.tensor=2", "resumed"),
        ("rollout.sync=disk", "resumed"),
        ("placement.colocate=true", "resumed"),
        ("eval.every=5", "resumed"),
        ("rollout.top_p=0.9", "afresh"),
        ("algorithm.dynamic_sampling.enabled=true", "afresh"),
        ("train.parallel.tensor=2", "resumed"),
        ("train.recompute=full", "resumed"),
        ("train.raw.bucket_size=999", "resumed"),
        ("rollout.raw.schedule-policy=lpm", "resumed"),
        ("train.offload_optimizer=true", "resumed"),
        ("algorithm.clip_high=0.2", "reused"),
        ("algorithm.name=dapo", "afresh"),
        ("train.updates_per_step=2", "afresh"),
        ("seed=1", "afresh"),
        ("data.train.limit=49", "afresh"),
        ("data.system_prompt=say", "afresh"),
        ("data.train.name=other", "afresh"),
        ("data.duplicates=drop", "reused"),
        ("reward.name=exact", "afresh"),
        ("reward.workers=9", "reused"),
        ("reward.last_number=never", "afresh"),
        ("train.optimizer.learning_rate=1", "afresh"),
        ("rollout.temperature=0.5", "afresh"),
    ],
)
def test_what_a_change_does_to_training(unchanged, plain_training, override, effect):
    (fingerprint, lineage), after = plain_training, train(unchanged, override)
    same = (fingerprint == after.fingerprint, lineage == after.lineage)
    assert same == {"reused": (True, True), "resumed": (False, True), "afresh": (False, False)}[effect]


def test_from_forces_its_stage_and_no_earlier_one(folder):
    assert train(folder, from_stage="convert").fingerprint == train(folder).fingerprint
    assert train(folder, from_stage="pool").lineage != train(folder).lineage


def test_a_changed_model_is_another_lineage_but_a_file_saved_again_is_not(folder):
    before = train(folder)
    (folder / "train.jsonl").write_text((folder / "train.jsonl").read_text(), encoding="utf-8-sig")
    assert train(folder).fingerprint == before.fingerprint
    with (folder / "model/model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert train(folder).lineage != before.lineage


def test_an_upgrade_of_the_rewards_keeps_the_lineage(folder, monkeypatch):
    before = train(folder)
    fingerprint, lineage = before.fingerprint, before.lineage
    monkeypatch.setattr("reprise.engines.rewards.identity._code_digest", lambda: "of another release")
    after = train(folder)
    assert (after.fingerprint == fingerprint, after.lineage == lineage) == (False, True)


def test_the_job_gets_a_copy_of_each_part_of_a_reward(folder):
    (folder / "mine.py").write_text("def short(response, answer): return len(response) < 9")
    parts = f"reward.parts=[{{name: math}}, {{name: '{folder}/mine.py:short', weight: 0.1}}]"
    stage = train(folder, "reward.name=sum", parts)
    stage.require_ready()
    assert [part.name for part in stage.job().reward.parts] == ["math", f"{stage.folder}/code/0/./mine.py:short"]


def test_a_users_function_counts_by_its_source_and_the_job_gets_a_copy(folder):
    (folder / "mine.py").write_text("from scale import SCALE\ndef loss(tokens, method): return SCALE * tokens.logprobs")
    (folder / "scale.py").write_text("SCALE = 1")
    before = train(folder, "algorithm.loss=mine:loss")
    before.folder.mkdir(parents=True)
    before.job()
    (folder / "notes.py").write_text("unrelated = True")
    assert train(folder, "algorithm.loss=./mine.py:loss").fingerprint == before.fingerprint
    (folder / "scale.py").write_text("SCALE = 2")
    assert train(folder, "algorithm.loss=mine:loss").lineage != before.lineage
    copies = {file.name: file.read_text() for file in (before.folder / "code/0").iterdir()}
    assert (copies.keys(), copies["scale.py"]) == ({"mine.py", "scale.py"}, "SCALE = 1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        pytest.param("algorithm.loss=mine:missing", "`mine` has no function `missing`", marks=pytest.mark.slow),
        pytest.param(
            "algorithm.loss=not_installed:loss",
            "No module named 'not_installed'.*`image.packages`",
            marks=pytest.mark.slow,
        ),
        ("algorithm.loss=mine:scalar", r"shape \(\).*a value for each token"),
        ("algorithm.loss=mine:detached", "has no gradient"),
        pytest.param(
            "algorithm.advantage=mine:scalar", "TypeError: scalar.. missing 1 required", marks=pytest.mark.slow
        ),
        ("reward.name=mine:episode", r"`reward.name` must take \(response, answer\)"),
        ("reward.name=not_installed:reward", "Your reward fails.*`image.packages`"),
        ("rollout.episode=mine:episode", "`async def`"),
        pytest.param("rollout.episode=mine:scalar", r"must take \(episode\)", marks=pytest.mark.slow),
    ],
)
def test_a_users_function_that_cannot_work_is_found_before_the_pool(folder, override, message):
    (folder / "mine.py").write_text(
        "def scalar(tokens, method): return tokens.logprobs.sum()\n"
        "def detached(tokens, method): return tokens.logprobs.detach()\n"
        "def episode(episode): pass\n"
    )
    with pytest.raises(InputError, match=message):
        train(folder, override).require_ready()


def test_a_disk_without_room_for_one_checkpoint_is_found_before_the_pool(folder, monkeypatch):
    monkeypatch.setattr(train_module, "free_bytes", lambda _: 1000)
    with pytest.raises(InputError, match=r"no room for a checkpoint\. It needs 0\.9 MB"):
        train(folder).require_ready()
