"""One evaluation on a real pool, with a killed job and a killed generator on the way. The tests go on in order."""

import json
import shutil
import subprocess
from unittest.mock import patch

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import read_table
from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.local import LocalPool
from reprise.engines.system.processes import end_processes
from reprise.tasks.base.eval_plan import Exam
from reprise.tasks.checks.harness_tasks import load_harness_tasks
from reprise.tasks.evaluate import Candidate, Evaluate
from tests.engine_pytest import engine_python, engine_variables
from tests.engines.evaluation.harness_tasks import ROWS, write_task
from tests.engines.jobs.jobs import Job
from tests.flows.user import User
from tests.watching import eventually, with_command

pytestmark = pytest.mark.slow

RECIPE = """
model: {path: model}
data: {train: {path: train.jsonl}}
rollout: {episode: "gated:episode", max_new_tokens: 4, cache_tokens: 2048, concurrency: 8}
recovery: {generator_timeout_seconds: 30}
eval:
  sets: [{path: test.jsonl}, {path: test.jsonl, name: sampled, samples: 4, limit: 7}]
  lm_eval: [{task: choose.yaml}, {task: write.yaml}]
"""
# Only as many episodes begin as the file `allowed` says.
EPISODE = """
import asyncio, pathlib
begun = 0
async def episode(episode):
    global begun
    number = begun = begun + 1
    while number > int(pathlib.Path({allowed!r}).read_text()):
        await asyncio.sleep(0.05)
    await episode.generate()
"""
TRANSFORMERS = """
import json, sys
from tests import tiny_models, reference
model, (prompts, pairs) = reference.load(sys.argv[1]), json.load(sys.stdin)
greedy = [reference.greedy(model, prompt, 4) for prompt in prompts]
print(json.dumps([greedy, [reference.logprobs(model, *pair).sum().item() for pair in pairs]]))
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("evaluation"), tiny_models / "qwen3")
    user.allow = lambda episodes: write_text(user.root / "allowed", str(episodes))
    (user.folder / "gated.py").write_text(EPISODE.format(allowed=str(user.root / "allowed")))
    (user.folder / "recipe.yaml").write_text(RECIPE)
    for kind in ("choose", "write"):
        write_task(user.folder, kind)
    user.export = shutil.copytree(tiny_models / "qwen3", user.root / "export")
    weights = load_file(file := user.export / "model.safetensors")
    save_file(weights | {"model.norm.weight": -weights["model.norm.weight"]}, file, {"format": "pt"})
    return user


@pytest.fixture(scope="module")
def start(user):
    class EvaluateJob(Job):
        def make_stage(self, context, pool, checked):
            self.tasks = load_harness_tasks(context.run.recipe, checked.output)
            return Evaluate(context, pool, Exam(checked, self.tasks, "float32"), Candidate(user.export, "export"))

    pool = LocalPool(user.root / "pool", engine_python(), find_accelerator("cpu"), devices=1, nodes=1)
    try:
        with pool.running() as api, patch("reprise.tasks.base.log.get_run_logger"):
            yield lambda *overrides: EvaluateJob(user, pool, api, *overrides)
    finally:
        end_processes(psutil.Process().children(), patience=5)


def test_a_job_that_is_killed_has_stored_what_it_had(user, start):
    user.allow(20)
    job = start()
    job.wait_until(lambda: sum(read_table(each).num_rows for each in job.folder.glob("drafts/test/*/*.parquet")) == 20)
    (driver,) = [each for each in with_command("reprise.engines.jobs.evaluate") if each.name() == "python"]
    driver.kill()
    eventually(lambda: not with_command("sglang"))


def test_the_next_goes_on_from_there_and_replaces_a_generator_that_dies(user, start):
    user.allow(10 + 7 * 4 + 12)
    user.job = job = start()
    job.wait_for("test: the starting model answers 30")
    job.wait_until(lambda: list(job.folder.glob("drafts/test/starting model/*.parquet")))
    job.generator("generator-1")[0].kill()
    user.allow(1000)
    assert job.outcome().kind == "result", job.outcome().message
    assert job.said("test: the model answers 10 questions, and has answered 20 before")
    assert job.said("generator-1 failed, and is replaced")
    user.scores = {score.name: score for score in job.stage.output_of({}).sets}
    sizes = {name: (score.rows, score.samples, score.failed) for name, score in user.scores.items()}
    assert sizes == {"test": (30, 1, 0), "sampled": (7, 4, 0), "choose": (12, 1, 0), "write": (12, 1, 0)}
    assert not (job.folder / "drafts").exists()


@pytest.mark.parametrize("ending", ["parquet", "baseline.parquet"])
def test_each_models_answers_are_those_that_transformers_gives(user, ending):
    answers = {name: read_table(user.job.folder / f"{name}.{ending}").to_pydict() for name in user.scores}
    choose, write = user.job.tasks
    prompts = answers["test"]["prompt_ids"] + [request.context for request in write.requests]
    asked = json.dumps([prompts, [request[:2] for request in choose.requests]])
    model = user.export if ending == "parquet" else user.folder / "model"
    command = [engine_python(), "-c", TRANSFORMERS, model]
    greedy, logprobs = json.loads(subprocess.check_output(command, input=asked, text=True, env=engine_variables()))

    assert (answers["test"]["group"], answers["test"]["response_ids"]) == (list(range(30)), greedy[:30])
    words = [" ".join(str(token - 6) for token in each if token > 5).partition(" 9")[0] for each in greedy[30:]]
    assert [each.replace("say", "").split() for each in answers["write"]["response"]] == [
        each.split() for each in words
    ]
    ours = [logprob for each in answers["choose"]["response"] for logprob, _ in json.loads(each)]
    assert ours == pytest.approx(logprobs, abs=1e-4)
    best = [max(range(3), key=lambda choice: logprobs[3 * row + choice]) for row in range(len(ROWS))]
    assert answers["choose"]["reward"] == [choice == row["gold"] for choice, row in zip(best, ROWS, strict=True)]
    assert answers["sampled"]["group"] == [row for row in range(7) for _ in range(4)]
    assert len(set(answers["sampled"]["response"])) > 14


def test_the_starting_models_answers_are_kept_for_as_long_as_their_settings_hold(user, start):
    job = start("eval.sets.1.temperature=0.5")
    assert job.outcome().kind == "result", job.outcome().message
    known = [each.partition(":")[0] for each in job.said("starting model's answers are known")]
    assert (known, len(job.said("the starting model answers"))) == (["test", "choose", "write"], 1)
