"""`reprise plan`, with nothing but a config."""

import json
import subprocess
import sys

import pytest

from reprise.flows.cli import _execute
from tests.engines.planning.jobs import write_configs

_SHOWING_IMPORTS = """
import sys
from reprise.flows.cli import main
code = main()
print(*sys.modules, file=sys.stderr)
sys.exit(code)
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(write_configs(tmp_path))
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    return lambda *arguments: _execute(["plan", *arguments])


def test_a_shipped_recipe_needs_no_data_no_workspace_and_no_large_library(plan, tmp_path):
    command = [sys.executable, "-c", _SHOWING_IMPORTS, "plan", "qwen3-4b-dapo", "model.path=4b", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    result = json.loads(ended.stdout)
    assert (ended.returncode, result["parameters"], result["devices"], result["fits"]) == (0, 4_022_468_096, 8, True)
    assert {name: role["devices"] for name, role in result["roles"].items()} == {
        "trainer": 2,
        "old_policy": 2,
        "generator": 4,
    }
    # Of 75% of 64 GiB, half the weights take 3.75, and each token takes 72 KiB.
    assert "takes free memory: about 644,489 tokens, or 28 of the longest" in " ".join(result["notes"])
    assert not {"prefect", "mlflow", "pyarrow", "numpy", "transformers"} & set(ended.stderr.split())
    assert not (tmp_path / "workspace").exists()


def test_what_does_not_fit_fails_and_names_a_change(plan):
    ended = plan("qwen3-30b-a3b-grpo", "model.path=30b", "train.offload_optimizer=false")
    assert ended.exit_code == 1 and "not calibrated on devices" in ended.text
    assert "node 0: devices 0-7" in ended.text and ended.text.endswith(": train.offload_optimizer=true")


def test_proposes_a_layout(plan):
    result = plan("qwen3-4b-dapo", "model.path=4b", "--devices", "32").data
    assert (result["devices"], result["fits"], len(result["placement"])) == (32, True, 32)
    assert "pool.nodes=2" in result["overrides"]


def test_an_unknown_architecture_gets_no_guess(plan):
    ended = plan("demo", "model.path=unknown", "train.backend=fsdp")
    result = ended.data
    assert (ended.exit_code, result["parameters"], result["fits"]) == (0, None, None) and "gpt2" in result["notes"][0]
    assert result.keys() == plan("qwen3-4b-dapo", "model.path=4b").data.keys()
    assert plan("demo", "model.path=unknown", "train.backend=fsdp", "--devices=4").exit_code == 2


@pytest.mark.parametrize(
    ("override", "code", "said"),
    [
        ("rollout.cache_tokens=100", 2, "`rollout.cache_tokens` is 100"),
        ("rollout.max_new_tokens=100000", 2, "the model's context is 40960"),
        ("rollout.raw.chunked-prefil-size=1", 2, "chunked-prefill-size"),
        ("rollout.cache_tokens=21000", 0, "A prompt of over 512 tokens would stop the run"),
        ("rollout.replicas=30", 0, "A node has 64 devices, and a usual host 16"),
    ],
)
def test_says_what_a_run_would_fail_on(plan, override, code, said):
    ended = plan("qwen3-4b-dapo", "model.path=4b", override)
    assert ended.exit_code == code and said in ended.text + ended.problem


@pytest.fixture
def phased(tmp_path):
    phases = (
        "[{name: sft, algorithm: {name: sft}, train: {recompute: none, parallel: {tensor: 1, data: 1}}}, {name: rl}]"
    )
    (tmp_path / "phased.yaml").write_text(f"extends: qwen3-4b-dapo\nmodel: {{path: ./4b}}\nphases: {phases}")
    return "phased.yaml"


@pytest.mark.parametrize("question", [[], ["--devices=32"]])
def test_every_phase_is_planned_and_the_overrides_make_all_of_them_fit(plan, phased, question):
    ended = plan(phased, *question)
    result = ended.data
    sft, rl = result["phases"]
    assert (sft["name"], set(sft["roles"]), rl["roles"]) == ("sft", {"trainer", "generator"}, result["roles"])
    if not question:
        assert (sft["fits"], rl["fits"], result["fits"], ended.exit_code) == (False, True, False, 1)

    changed = plan(phased, *result["overrides"]).data
    assert changed["fits"] and changed["phases"][1] == rl
    assert not question or [each["devices"] for each in changed["phases"]] == [32, 32]
