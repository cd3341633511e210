"""An agent that branches, rewrites its history, crashes and waits for a weight update, in a real train job."""

import json

import pytest

from tests.engines.jobs.jobs import running_pool
from tests.files import write_rows
from tests.flows.user import User

RECIPE = """
model: {path: model, precision: float32}
data: {train: {path: train.jsonl}}
train: {steps: 2, optimizer: {learning_rate: 0.001}}
rollout:
  agent: {function: "agent.py:solve", max_prompt_tokens: 100}
  prompts: 2
  samples: 3
  max_new_tokens: 20
  temperature: 0.8
  cache_tokens: 2048
  max_staleness: 1
eval: {sets: [{path: test.jsonl}], every: 2, early_baseline: false}
"""
AGENT = """
import os, random, time
from pathlib import Path
from openai import OpenAI

client = OpenAI()

def ask(messages, **options):
    choices = client.chat.completions.create(model="gpt-x", messages=messages, max_tokens=3, **options).choices
    return [{"role": "assistant", "content": each.message.content} for each in choices]

def is_first(name):
    try:
        return bool(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False

def solve(row):
    asked = [{"role": "user", "content": row["question"]}]
    first, other = ask(asked, n=2, temperature=0)
    if row["use"] == "training" and is_first("waits"):
        while not Path("updated").exists():
            time.sleep(0.1)
    elif row["use"] == "training" and is_first("crashes"):
        raise KeyError("on purpose")
    ask([*asked, first, {"role": "user", "content": "say 7"}])
    ask([{"role": "system", "content": "say 3"}, {"role": "user", "content": other["content"]}])
    return random.random()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("agent"), tiny_models / "qwen3")
    (user.folder / "agent.py").write_text(AGENT)
    (user.folder / "recipe.yaml").write_text(RECIPE)
    write_rows(user.folder / "train.jsonl", [{"question": f"say {n}", "use": "training"} for n in range(8)])
    write_rows(user.folder / "test.jsonl", [{"question": f"say {n}", "use": "testing"} for n in (60, 61)])
    with running_pool(user, devices=2) as start:
        job = start()
        job.wait_for_steps(1)
        (user.folder / "updated").touch()
        assert job.result()["step"] == 2
        yield job


def test_the_trainer_scores_every_sequence_as_the_generator_sampled_it(job):
    first, samples = job.steps()[0].values, [each for each in job.samples("rollouts")[1] if not each.error]
    assert all(len(each.sequence_starts) >= 3 for each in samples)
    assert first["trained_tokens"] == sum(len(each.logprobs) for each in samples)
    assert first["logprob_gap"] < 1e-4 and first["grad_norm"] > 0


def test_an_episode_goes_on_under_new_weights_and_a_crash_costs_one(job):
    samples = [each for step in job.samples("rollouts").values() for each in step]
    assert len(samples) == 2 * 2 * 3
    assert any(set(each.versions) == {0, 1} for each in samples)
    (failed,) = [each for each in samples if each.error]
    assert "KeyError: 'on purpose' (agent.py" in failed.error
    assert sum(step.values["failed_answers"] for step in job.steps()) == 1


def test_evaluation_runs_the_same_agent_and_stores_its_transcripts(job):
    for sample in job.samples("evaluations/test")[2]:
        *_, last = json.loads(sample.conversations)
        assert [each["role"] for each in last] == ["system", "user", "assistant"]
        assert 0 < sample.reward < 1 and set(sample.versions) == {2}
