import ast
import re
from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.cpu.accelerator import Cpu
from reprise.engines.accelerators.npu import accelerator

ROOT = Path(__file__).parents[3]
MAY_NAME_DEVICES = (ROOT / "engines/accelerators", ROOT / "flows/cli/parser.py")  # the help has example commands
SENTENCE = re.compile(r"[A-Z][a-z]+( \S+){3}")
DEVICE_NAME = re.compile(
    r"(?<![a-z])(cuda|npus?|gpus?|nccl|hccl|ascend|nvidia|huawei|mindspeed|910[bc])(?![a-z])", re.I
)
# The engines' own words, which they use on every accelerator.
ENGINES_WORDS = re.compile(
    r"cuda[_-]graph|cuda_manual_seed|cuda_rng|SGLANG_CUDA_COREDUMP|nccl[_-]port|num.gpus|'GPU'|base.gpu.id|gpu.id.step"
    r"|gpu.memory.utilization|num_gpu_blocks"
)


def code_of(text):
    """Without docstrings, comments and sentences for the user, which may give a device as an example."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
        elif isinstance(node, ast.Constant) and SENTENCE.match(str(node.value)):
            node.value = ""
    return ast.unparse(tree)


def test_no_code_outside_the_accelerators_names_a_device():
    named = []
    for folder in ("artifacts", "engines", "tasks", "flows"):
        for file in (ROOT / folder).rglob("*.py"):
            if not any(map(file.is_relative_to, MAY_NAME_DEVICES)) and DEVICE_NAME.search(text := file.read_text()):
                lines = ENGINES_WORDS.sub("", code_of(text)).splitlines()
                named += [f"{file.relative_to(ROOT)}: {line}" for line in lines if DEVICE_NAME.search(line)]
    assert named == []


def test_unknown_names_get_the_known_ones():
    with pytest.raises(InputError, match="Use one of: cpu, cuda, npu"):
        find_accelerator("tpu")
    with pytest.raises(InputError, match=r"`a100-80g`, which is no model of `npu`\. Use one of: 910c, 910b"):
        find_accelerator("npu").model("a100-80g")


@pytest.mark.parametrize(("visible", "device", "ordinal"), [(None, "11", 11), ("4,5,6", "6", 2), ("MIG-a", "MIG-a", 0)])
def test_a_devices_ordinal_is_its_place_among_the_visible_ones(monkeypatch, visible, device, ordinal):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert find_accelerator("cuda").ordinal_of(device) == ordinal


def test_no_two_processes_of_a_host_share_a_port_of_hccls(monkeypatch):
    ports = []
    for chip in range(16):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", f"{chip},{chip + 1}")
        for variables in (
            accelerator.port_ranges(str(chip), generates=False),
            find_accelerator("npu").sglang_environment(2),
        ):
            for side in ("HOST", "NPU"):
                first, last = map(int, variables[f"HCCL_{side}_SOCKET_PORT_RANGE"].split("-"))
                ports += range(first, last + 1)
    assert len(ports) == len(set(ports)) >= 64 * 16
    assert 60999 < min(ports) < max(ports) <= 65535  # Linux hands out ports up to 60999


@pytest.mark.parametrize(("seconds", "connect", "execute"), [(10, 120, 5), (1800, 1800, 1770), (9000, 7200, 8970)])
def test_hccls_timeouts_follow_the_pools_within_its_limits(seconds, connect, execute):
    variables = find_accelerator("npu").pool_environment(seconds)
    assert (variables["HCCL_CONNECT_TIMEOUT"], variables["HCCL_EXEC_TIMEOUT"]) == (str(connect), str(execute))


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("sse2 avx2 f16c", "float32"), ("avx2 avx512f", "float32"), ("avx512_bf16", "bfloat16"), ("amx_bf16", "bfloat16")],
)
def test_bfloat16_is_chosen_only_with_instructions_for_it(tmp_path, flags, precision):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\n")
    assert Cpu(tmp_path / "cpuinfo").fastest_precision() == precision
