import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import patch

import torch

from reprise.engines.accelerators.cpu import cores
from tests import reference

PREPARE = "from reprise.engines.accelerators import find_accelerator; cpu = find_accelerator('cpu')\n"


def run(script, *arguments):
    return subprocess.run([sys.executable, "-c", PREPARE + script, *arguments], capture_output=True, text=True)


def test_the_megatron_adaptor_leaves_torch_and_transformers_as_they_were(tiny_models):
    script = """
import sys, torch
cpu.prepare_megatron({})
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel import schedules
from tests import reference

assert schedules.torch.zeros(1, device="cuda").is_cpu
assert not torch.cuda.is_available() and torch.zeros(1).type() == "torch.FloatTensor"
with torch.device("meta"):
    assert torch.empty(1).is_meta and torch.arange(2).is_meta and torch.tensor([1]).is_meta

tracker = tensor_parallel.get_cuda_rng_tracker()
tracker.add("ours", 7)
with tracker.fork("ours"):
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(7)))

print(*reference.logprobs(reference.load(sys.argv[1]), [3], list(range(4, 30))).tolist())
"""
    done = run(script, tiny_models / "llama")
    assert done.returncode == 0, done.stderr
    expected = reference.logprobs(reference.load(tiny_models / "llama"), [3], list(range(4, 30)))
    assert reference.largest_difference([float(word) for word in done.stdout.split()], expected) < 1e-6


def test_a_hook_that_sglang_could_not_apply_stops_the_server():
    script = """
from reprise.engines.accelerators.cpu import sglang_adaptor
sglang_adaptor._HOOKS = {"sglang.srt.environ.renamed": ("after", print)}
cpu.prepare_sglang()
from sglang.srt.plugins import load_plugins
load_plugins()
cpu.verify_sglang()
"""
    assert "not the pinned one: it has no sglang.srt.environ.renamed" in run(script).stderr.splitlines()[-1]


def test_engines_divide_the_cores_among_those_that_compute(tmp_path):
    script = """
import sys, torch
from reprise.engines.accelerators.cpu.cores import Cores
cores = Cores(sys.argv[1], 6)
for line in sys.stdin:
    getattr(cores, line.strip())()
    print(torch.get_num_threads(), flush=True)
"""
    command, pipes = (
        [sys.executable, "-c", script, tmp_path / "cores"],
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )

    def threads(process, call):
        time.sleep(0.05)  # a share holds for a moment
        print(call, file=process.stdin, flush=True)
        return int(process.stdout.readline())

    with subprocess.Popen(command, text=True, **pipes) as one, subprocess.Popen(command, text=True, **pipes) as other:
        assert [threads(one, "take"), threads(other, "take"), threads(one, "take")] == [6, 3, 3]
        assert [threads(other, "release"), threads(one, "take"), threads(other, "take")] == [1, 6, 3]
        other.kill()
        other.wait()
        assert threads(one, "take") == 6
        one.stdin.close()


def test_a_training_step_looks_at_its_share_forward_and_backward():
    looks, model = [], torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    shared = SimpleNamespace(take=lambda: looks.append("take"), release=lambda: looks.append("release"))
    with patch.object(cores, "_shared", lambda: shared), cores.sharing():
        output = model(torch.ones(2))
        forward = len(looks)
        output.sum().backward()
    model(torch.ones(2))
    assert (forward, looks[forward:]) == (4, ["take"] * 3 + ["release"])
