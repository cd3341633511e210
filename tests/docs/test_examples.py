"""Runs the manual's examples: each page's blocks in order, in an empty folder with a workspace of its own."""

import inspect
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.system.processes import end_processes
from reprise.flows.cli import _execute
from tests.docs.pages import PAGES, ROOT, blocks, each_page
from tests.engine_pytest import IMAGES
from tests.watching import eventually, free_ports

pytestmark = pytest.mark.integration
SERVING_PORT = "8000"


def pages_with(*marks):
    return [page for page in PAGES if any(block.is_code and block.mark in marks for block in blocks(page))]


@pytest.fixture
def terminal(tmp_path):
    """An empty folder and the variables of an activated environment."""
    (folder := tmp_path / "project").mkdir()
    (workspace := tmp_path / "workspace").mkdir()
    prefect_port, mlflow_port = free_ports(2)
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "REPRISE_HOME": str(workspace),
        "REPRISE_PREFECT_PORT": str(prefect_port),
        "REPRISE_MLFLOW_PORT": str(mlflow_port),
        "PREFECT_HOME": str(tmp_path / "prefect-home"),
    }
    with patch.dict(os.environ, variables), chdir(folder):
        yield workspace


def command_of(block):
    return ["bash", "-ec", block.text] if block.language == "sh" else [sys.executable, "-c", block.text]


def run(command):
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, f"{shlex.join(command)}\n{ended.stdout}{ended.stderr}"
    return ended.stdout


def run_quickly(words):
    """`reprise` runs in this process, which saves its imports."""
    if words[0] != "reprise" or "--help" in words:
        return run(words)
    outcome = _execute(words[1:])
    assert outcome.exit_code == 0, f"{shlex.join(words)}\n{outcome.text}\n{outcome.problem}"
    return outcome.text


def follow(page, marks, run_block):
    """An `output` block must be in what the last block printed."""
    printed = None
    for block in blocks(page):
        if block.title:
            Path(block.title).write_text(block.text)
        elif block.is_code:
            printed = run_block(block) if block.mark in marks else None
        elif block.mark == "output" and printed is not None:
            assert [line for line in block.text.splitlines() if line not in printed] == [], printed


@each_page(pages_with(""))
def test_the_quick_examples_run(page, terminal):
    def run_block(block):
        return "\n".join(map(run_quickly, block.commands)) if block.commands else run(command_of(block))

    follow(page, [""], run_block)


def test_the_examples_of_extending_fit_the_code():
    defined = {}
    for block in blocks(ROOT / "docs/development/extending.md"):
        if block.title:
            exec(block.text, defined)
    reward = defined["ContainsReward"](Reward())
    assert [reward(Submission(text, '["Rome", "Roma"]'))["score"] for text in ("In Roma.", "In Paris.")] == [1, 0]
    assert not inspect.isabstract(defined["CountTokens"])


@pytest.mark.slow
@each_page(pages_with("slow"))
def test_the_examples_that_train_run(page, terminal, tmp_path):
    (terminal / "images").symlink_to(IMAGES)
    (port,) = free_ports(1)

    def run_block(block):
        command = command_of(block._replace(text=block.text.replace(SERVING_PORT, str(port))))
        if block.mark != "server":
            return run(command)
        log = tmp_path / "server.log"
        output = stack.enter_context(log.open("w"))
        server = subprocess.Popen(command, stdout=output, stderr=output)
        eventually(lambda: server.poll() is not None or f":{port}" in log.read_text(), seconds=600)
        assert server.poll() is None, log.read_text()
        return log.read_text()

    with ExitStack() as stack:
        stack.callback(lambda: end_processes(psutil.Process().children(), patience=60))
        stack.callback(run, ["reprise", "down"])
        follow(page, ["", "slow", "server"], run_block)
