"""Evaluate jobs on a real pool: against transformers, and with a killed job and a killed generator on the way."""

import json
import shutil
import subprocess
from unittest.mock import patch

import pytest
from safetensors.numpy import load_file, save_file

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import read_table
from reprise.tasks.base.eval_plan import EvalInputs, load_harness_tasks
from reprise.tasks.evaluate import Candidate, Evaluate
from tests.engine_pytest import engine_python, engine_variables
from tests.engines.evaluation.harness_tasks import ROWS, write_task
from tests.engines.jobs.jobs import Job, running_pool
from tests.flows.user import User
from tests.watching import eventually, with_command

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
from tests import reference
prompts, pairs = json.load(sys.stdin)
for model in map(reference.load, sys.argv[1:]):
    greedy = [reference.greedy(model, prompt, 4) for prompt in prompts]
    print(json.dumps([greedy, [reference.logprobs(model, *pair).sum().item() for pair in pairs]]))
"""


@pytest.fixture(scope="module", params=["no faults", pytest.param("faults", marks=pytest.mark.slow)])
def user(request, tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("evaluation"), tiny_models / "qwen3")
    user.has_faults = request.param == "faults"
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
            return Evaluate(context, pool, EvalInputs(checked, self.tasks, "float32"), Candidate(user.export, "export"))

    with (
        running_pool(user, devices=1, kind=EvaluateJob) as start,
        patch("reprise.tasks.base.prefect_ui.get_run_logger"),
    ):
        yield start


def second_job_after_faults(user, start):
    """The first job is killed. The second goes on from what that had stored, and loses a generator."""
    user.allow(20)
    job = start()
    job.wait_until(lambda: sum(read_table(each).num_rows for each in job.folder.glob("drafts/test/*/*.parquet")) == 20)
    (driver,) = [each for each in with_command("reprise.engines.jobs.evaluate") if each.name() == "python"]
    driver.kill()
    eventually(lambda: not with_command("sglang"))

    user.allow(10 + 7 * 4 + 12)
    job = start()
    job.wait_until(lambda: list(job.folder.glob("drafts/test/starting model/*.parquet")))
    job.generator("generator-1")[0].kill()
    user.allow(1000)
    job.wait_for("generator-1 failed, and is replaced")
    assert job.said("test: the model responds to 10 prompts, after 20 in an earlier attempt")
    return job


@pytest.fixture(scope="module")
def job(user, start):
    user.allow(1000)
    job = second_job_after_faults(user, start) if user.has_faults else start()
    job.result()
    job.scores = {score.name: score for score in job.stage.output_of({}).sets}
    return job


@pytest.fixture(scope="module")
def stored(job):
    """By model, and then by set or task."""
    endings = {"export": "parquet", "starting model": "baseline.parquet"}
    return {
        model: {name: read_table(job.folder / f"{name}.{ending}").to_pydict() for name in job.scores}
        for model, ending in endings.items()
    }


@pytest.fixture(scope="module")
def from_transformers(user, job, stored):
    choose, write = job.tasks
    prompts = stored["export"]["test"]["prompt_ids"] + [request.context for request in write.requests]
    asked = json.dumps([prompts, [request[:2] for request in choose.requests]])
    command = [engine_python(), "-c", TRANSFORMERS, user.export, user.folder / "model"]
    lines = subprocess.check_output(command, input=asked, text=True, env=engine_variables()).splitlines()
    return dict(zip(stored, map(json.loads, lines), strict=True))


def test_every_set_and_task_is_scored_whole(job):
    sizes = {name: (score.rows, score.samples, score.failed) for name, score in job.scores.items()}
    assert sizes == {"test": (30, 1, 0), "sampled": (7, 4, 0), "choose": (12, 1, 0), "write": (12, 1, 0)}
    assert not (job.folder / "drafts").exists()


@pytest.mark.parametrize("model", ["export", "starting model"])
def test_each_models_responses_are_those_that_transformers_gives(stored, from_transformers, model):
    tables, (greedy, logprobs) = stored[model], from_transformers[model]
    assert (tables["test"]["group"], tables["test"]["response_ids"]) == (list(range(30)), greedy[:30])
    words = [" ".join(str(token - 6) for token in each if token > 5).partition(" 9")[0] for each in greedy[30:]]
    assert [each.replace("say", "").split() for each in tables["write"]["response"]] == [each.split() for each in words]
    ours = [logprob for each in tables["choose"]["response"] for logprob, _ in json.loads(each)]
    assert ours == pytest.approx(logprobs, abs=1e-4)
    best = [max(range(3), key=lambda choice: logprobs[3 * row + choice]) for row in range(len(ROWS))]
    assert tables["choose"]["reward"] == [choice == row["gold"] for choice, row in zip(best, ROWS, strict=True)]
    assert tables["sampled"]["group"] == [row for row in range(7) for _ in range(4)]
    assert len(set(tables["sampled"]["response"])) > 14


@pytest.mark.slow
@pytest.mark.usefixtures("job")
def test_the_starting_models_responses_are_kept_for_as_long_as_their_settings_hold(start):
    job = start("eval.sets.1.temperature=0.5")
    job.result()
    known = [each.partition(":")[0] for each in job.said("starting model's responses are stored already")]
    assert (known, len(job.said("the starting model responds to"))) == (["test", "choose", "write"], 1)
