import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "trainer.py"
# All that is installed is hidden, but for torch, Megatron-core and what they require. Megatron also imports Triton.
HIDING = """
import re, sys
from importlib.metadata import PackageNotFoundError, packages_distributions, requires

def plain(name):
    return name.lower().replace("_", "-")

wanted, kept = ["torch", "megatron-core", "triton"], {"reprise"}
while wanted:
    if (name := plain(wanted.pop())) not in kept:
        kept.add(name)
        try:
            wanted += [re.match(r"[\\w-]+", each)[0] for each in requires(name) or () if "extra" not in each]
        except PackageNotFoundError:
            pass
for module, owners in packages_distributions().items():
    if not kept & set(map(plain, owners)) and module not in sys.stdlib_module_names:
        sys.modules.setdefault(module, None)
"""


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
@pytest.mark.slow
def test_the_trainers_benchmark_needs_only_torch_and_megatron(tiny_models, tmp_path, accelerator):
    if accelerator == "cuda" and not torch.cuda.is_available():
        pytest.skip("This machine has no GPU.")
    (tmp_path / "sitecustomize.py").write_text(HIDING)
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{BENCHMARK.parents[1] / 'src'}"}
    assert subprocess.run([sys.executable, "-c", "import pydantic"], env=variables, capture_output=True).returncode
    options = ["--accelerator", accelerator, "--precision=bfloat16", "--repeats=1", "--each-gain", "--prompt-tokens=9"]
    command = [sys.executable, BENCHMARK, "--config", tiny_models / "qwen3" / "config.json", *options]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    agreement, *ways = map(json.loads, done.stdout.splitlines())
    assert [(each["agrees"], each["logprob_error"] > 0) for each in agreement["parity"]] == [(True, True)] * 2
    assert len(ways) == 6
