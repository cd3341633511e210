"""`reprise device-check` with the CPU as the device."""

import shutil

import pytest

from reprise.flows.cli import _execute
from tests.engine_pytest import IMAGES, engine_python
from tests.watching import descendants

PASSWORD = "correct-horse-battery"
OF_A_TRAINER = ("log-probabilities", "SFT step", "memory", "MFU", "offload", "save and resume")
OF_THE_GENERATOR = ("start", "sampling", "RL step", "weight sync")
# Python runs this as it starts. The trainer then follows its gradient the wrong way, and SGLang lacks a kernel.
FAULTS = """
import sys
from importlib.abc import MetaPathFinder

class Faults(MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "sglang.srt.models.qwen3":
            raise ImportError("no kernel fused_rope at https://me:correct-horse-battery@mirror.invalid")
        if name == "reprise.engines.trainers.megatron.ranks":
            from reprise.engines.trainers.worker import learner
            rate = learner.learning_rate
            learner.learning_rate = lambda *arguments: -rate(*arguments)

sys.meta_path.insert(0, Faults())
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(folder := tmp_path / "it's $HOME: é"))
    monkeypatch.chdir(tmp_path)
    folder.mkdir()
    return folder


@pytest.fixture
def check(workspace):
    engine_python()
    (workspace / "images").symlink_to(IMAGES)
    before = set(descendants())
    yield lambda *words: _execute(["device-check", "pool.accelerator=cpu", *words])
    assert set(descendants()) <= before


def named(outcome, state):
    return {check["name"] for check in outcome.data["checks"] if check["state"] == state}


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings", ["", pytest.param("train.backend=fsdp model.precision=float32", marks=pytest.mark.slow)]
)
def test_a_sound_machine_passes_every_check_without_a_network(check, workspace, tmp_path, settings):
    proxies = [f"pool.environment.{name}=http://127.0.0.1:9" for name in ("https_proxy", "HTTPS_PROXY")]
    outcome = check(*settings.split(), *proxies)
    assert outcome.exit_code == 0, outcome.text
    of_trainers = {f"{name} ({case})" for name in OF_A_TRAINER for case in ("dense", "MoE")}
    assert named(outcome, "passed") >= {"attention", *of_trainers, *(f"{name} (SGLang)" for name in OF_THE_GENERATOR)}
    report = (tmp_path / "device-check.txt").read_text()
    assert "passed   weight sync (SGLang)" in report and " torch==" in report
    assert not list((workspace / "logs").iterdir())


@pytest.mark.slow
def test_faults_are_named_and_the_report_has_their_logs_without_secrets(check, tmp_path):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/sitecustomize.py").write_text(FAULTS)
    outcome = check(f"pool.environment.PYTHONPATH={tmp_path / 'faults'}", "--report", "my report.txt")
    assert outcome.exit_code == 1
    assert named(outcome, "failed") == {"SFT step (dense)", "SFT step (MoE)", "the rest (dense)"}
    report = (tmp_path / "my report.txt").read_text()
    assert "--- generator.log" in report and "no kernel fused_rope" in report and PASSWORD not in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.steps=3", "`train.steps` has no effect on the check"),
        ("--report absent/report.txt", "Name a file in a folder that exists"),
        ("rollout.raw.absent=1", "is no flag of SGLang"),
        ("pool.kind=kuberay", "only this machine"),
        ("pool.accelerator=npu", "looked for `npu-smi` on PATH"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(workspace, words, message):
    if "npu" in words and shutil.which("npu-smi"):
        pytest.skip("this machine has NPUs")
    outcome = _execute(["device-check", *words.split()])
    assert outcome.exit_code == 2 and message in outcome.problem
    assert not list(workspace.glob("images/*"))
