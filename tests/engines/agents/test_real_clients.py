"""Clients that others wrote, each in its own virtual environment, through a real train job with a tiny policy."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from transformers import PreTrainedTokenizerFast
from uv import find_uv_bin

from reprise.engines.images.sources import uv_environment
from tests.engine_pytest import engine_python, engine_variables, made_once
from tests.engines.agents.clients.chats import FOUND, LONG, MISSED, QUESTION, SHORT, TEMPLATE
from tests.engines.jobs.jobs import running_pool
from tests.files import write_rows
from tests.flows.user import User
from tests.watching import eventually, free_ports

pytestmark = pytest.mark.slow

CLIENTS = Path(__file__).with_name("clients")
STEPS, PROMPTS, SAMPLES = 2, 4, 4
# `top_p` keeps the policy to the replies that it has learnt.
RECIPE = f"""
model: {{path: model, precision: float32}}
data: {{train: {{path: train.jsonl}}, duplicates: keep, conflicts: keep}}
train: {{steps: {STEPS}}}
rollout:
  {{prompts: {PROMPTS}, samples: {SAMPLES}, max_new_tokens: 64, top_p: 0.9, max_staleness: 0, cache_tokens: 4096,
    agent: {{max_prompt_tokens: 256}}}}
eval: {{sets: [{{path: test.jsonl}}], early_baseline: false}}
"""
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "GRADIO_ANALYTICS_ENABLED": "False"}


@pytest.fixture(scope="module")
def user(tmp_path_factory, smollm):
    def make(folder):
        command = [engine_python(), "-m", "tests.engines.agents.clients.policy", smollm, folder]
        subprocess.run(command, check=True, env=engine_variables())

    os.environ.update(NO_TELEMETRY)
    sources = [TEMPLATE, *((CLIENTS / name).read_text() for name in ("policy.py", "chats.py"))]
    user = User(tmp_path_factory.mktemp("clients"), made_once("policy", sources, make))
    (user.folder / "recipe.yaml").write_text(RECIPE)
    return user


@pytest.fixture(scope="module")
def start(user):
    with running_pool(user, devices=2) as start:
        yield start


def python_with(requirement, folder):
    variables, python = uv_environment(os.environ), folder / "venv/bin/python"
    subprocess.run([find_uv_bin(), "venv", "--quiet", "--python", engine_python(), folder / "venv"], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "--python", python, requirement], check=True, env=variables)
    return python


def trained_samples(user, start, file, python, rows):
    shutil.copy(CLIENTS / file, user.folder)
    write_rows(user.folder / "train.jsonl", [{"question": QUESTION["content"], **row} for row in rows])
    job = start(f"rollout.agent.function={file}:solve", f"rollout.agent.python={python}")
    assert job.result()["step"] == STEPS
    learnt = [step.values for step in job.steps() if step.values["grad_norm"] > 0]
    assert learnt and all(values["logprob_gap"] < 1e-3 for values in learnt)
    samples = [sample for step in job.samples("rollouts").values() for sample in step]
    assert [sample.error for sample in samples] == [None] * STEPS * PROMPTS * SAMPLES
    assert {sample.row for sample in samples} == set(range(len(rows)))
    return samples


def assert_are_the_chats(samples, model, chats_by_reward):
    """Each episode is one sequence: transformers' tokens of the whole chat, with loss on the assistant's alone."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    assert {round(sample.reward, 3) for sample in samples} == set(chats_by_reward)
    for sample in samples:
        messages, tools = chats_by_reward[round(sample.reward, 3)]
        text = tokenizer.apply_chat_template(messages, tools, tokenize=False).removesuffix("\n")
        assert [*sample.prompt_ids, *sample.response_ids] == tokenizer.encode(text)
        replies = [turn.removeprefix("assistant\n") for turn in text.split("<|im_start|>") if turn.startswith("assist")]
        own = [token for at, token in enumerate(sample.response_ids) if at not in sample.masked_positions]
        assert tokenizer.decode(own) == "".join(map(str.rstrip, replies))


@pytest.mark.parametrize(
    ("requirement", "file", "styles"),
    [
        ("openai==3.76.1", "with_openai.py", ["sync", "async", "stream", "async stream"]),
        ("anthropic==2.25.0", "with_anthropic.py", ["plain", "stream", "runner"]),
        ("openai-agents==0.30.0", "with_agents_sdk.py", ["plain", "stream"]),
    ],
)
def test_an_agent_with_a_tool_is_trained(user, start, tmp_path, requirement, file, styles):
    rows = [{"style": style} for style in styles]
    samples = trained_samples(user, start, file, python_with(requirement, tmp_path), rows)
    assert_are_the_chats(samples, user.folder / "model", {1: FOUND, 0: MISSED})


@contextmanager
def echo_environment(python, folder):
    """The one that `openenv init` writes, with room for a whole batch of sessions."""
    without_uv = os.environ | {"PATH": str(python.parent)}  # with it, `init` would also write a lock file
    subprocess.run([python.with_name("openenv"), "init", "echo"], cwd=folder, check=True, env=without_uv)
    app = folder / "echo/server/app.py"
    app.write_text(app.read_text().replace("max_concurrent_envs=1,", f"max_concurrent_envs={2 * PROMPTS * SAMPLES},"))
    (port,) = free_ports(1)
    command = [python, "-m", "uvicorn", "echo.server.app:app", "--host", "127.0.0.1", "--port", str(port)]

    def is_up():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(command, cwd=folder) as server:
        try:
            eventually(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_an_environment_of_openenv_gives_the_reward(user, start, tmp_path):
    python = python_with("openenv==0.10.0", tmp_path)
    with echo_environment(python, tmp_path) as url:
        samples = trained_samples(user, start, "with_openenv.py", python, [{"environment": url}])
    assert_are_the_chats(samples, user.folder / "model", {0.3: SHORT, 1: LONG})
