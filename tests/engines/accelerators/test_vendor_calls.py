"""Our calls to the vendors' modules, which are replaced here. test_mindspeed.py has MindSpeed's real source."""

import os
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from reprise.engines.accelerators import find_accelerator
from reprise.engines.doctor.attention import check_attention
from reprise.engines.pools.launch import JobVariables, runtime_env
from reprise.engines.trainers.ops.attention import SegmentAttention, Segments
from tests.engines.accelerators.torch_npu_stand_in import modules_of_torch_npu
from tests.engines.accelerators.without_ascend import aligned_bottom_right, npu_fusion_attention


def flash_attention(query, key, value, query_bounds, key_bounds, max_q, max_k, dropout_p, is_causal, _, *, scale):
    """For torch's own operator, which has a kernel only on a GPU."""
    assert (dropout_p, is_causal, query_bounds.dtype, key_bounds.dtype) == (0, True, torch.int32, torch.int32)
    assert (max_q, max_k) == (query_bounds.diff().max(), key_bounds.diff().max())
    output = aligned_bottom_right(query_bounds.tolist(), key_bounds.tolist(), query, key, value, scale)
    return output, *(torch.empty(0) for _ in range(4))


@pytest.fixture
def kernels():
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.dict(sys.modules, modules_of_torch_npu(npu_fusion_attention)),
    ):
        library.impl("_flash_attention_forward", flash_attention, "AutogradCPU")
        yield


@pytest.mark.parametrize("name", ["cpu", "cuda", "npu"])
@pytest.mark.parametrize("prefixes", [[None, 0, 0, 0, 0, 0, 0, None, None, 8], [None] * 10], ids=["shared", "unshared"])
def test_a_packed_row_gets_the_attention_of_a_dense_mask(kernels, monkeypatch, name, prefixes):
    lengths = [3, 2, 4, 70, 30, 1, 40, 1, 5, 2]
    segment = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    prefix = torch.tensor([-1 if each is None else each for each in prefixes])[segment]
    visible = (segment[:, None] == segment).tril() | (prefix[:, None] == segment)
    torch.manual_seed(0)
    inputs = [torch.randn(len(segment), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    query, key, value = (each.transpose(0, 1).repeat_interleave(4 // each.shape[1], 0) for each in inputs)
    expected = ((0.3 * query @ key.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(0, 1)

    monkeypatch.setattr(type(find_accelerator(name)), "attention_precisions", ("float32",))
    layer = SegmentAttention(find_accelerator(name), softmax_scale=0.3)
    output = layer(*inputs, Segments(lengths, prefixes, "cpu"), SimpleNamespace(size=lambda: 1))

    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (output, expected)))


@pytest.mark.parametrize(
    ("name", "precision", "state"),
    [
        ("cpu", "float32", "passed"),
        ("cuda", "bfloat16", "passed"),
        ("cuda", "float32", "warning"),
        ("npu", "bfloat16", "passed"),
    ],
)
def test_the_doctor_passes_a_right_kernel_and_names_a_precision_without_one(kernels, name, precision, state):
    accelerator = find_accelerator(name)
    accelerator.torch_device = "cpu"
    assert check_attention(accelerator, precision).state == state


def aligned_top_left(query, key, value, queries, keys):
    ends = [start + length for start, length in zip(keys.bounds.tolist(), queries.bounds.diff().tolist(), strict=False)]
    seen = torch.cat([torch.arange(*pair) for pair in zip(keys.bounds.tolist(), ends, strict=False)])
    return aligned_bottom_right(*[queries.bounds.tolist()] * 2, query, key[seen], value[seen], 0.11)


def without_the_keys_gradient(query, key, value, queries, keys):
    return aligned_bottom_right(
        queries.bounds.tolist(), keys.bounds.tolist(), query, key.detach() + 0 * key, value, 0.11
    )


@pytest.mark.parametrize(
    ("kernel", "result"), [(aligned_top_left, "output"), (without_the_keys_gradient, "keys' gradient")]
)
def test_the_doctor_fails_a_wrong_kernel(kernel, result):
    accelerator = find_accelerator("cpu")
    accelerator.attention_kernel = lambda _: kernel
    check = check_attention(accelerator, "bfloat16")
    assert check.state == "failed" and f"the {result} is" in check.detail


def test_keys_and_values_are_not_copied_when_no_prompt_is_shared():
    inputs, kernel = [torch.randn(5, 2, 8) for _ in range(3)], MagicMock(side_effect=lambda query, *_: query)
    layer = SegmentAttention(
        SimpleNamespace(attention_kernel=lambda _: kernel, attention_precisions=["float32"]), softmax_scale=0.3
    )
    layer(*inputs, Segments([2, 3], [None, None], "cpu"), SimpleNamespace(size=lambda: 1))
    assert [each.data_ptr() for each in kernel.call_args.args[:3]] == [each.data_ptr() for each in inputs]


def test_mindspeed_loads_after_torch_npu_and_before_megatron_and_gets_the_runs_settings(tmp_path, monkeypatch):
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "torch_npu.py").write_text("")
    (tmp_path / "mindspeed/megatron_adaptor.py").write_text(
        "import sys\nseen = ['torch_npu' in sys.modules, sys.argv[1:]]\nrepatch = seen.append"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["worker.py", "--node-id=7"])
    with patch.dict(sys.modules, {"megatron.core": MagicMock()}):
        with pytest.raises(RuntimeError, match="imported before MindSpeed"):
            find_accelerator("npu").prepare_megatron({})
        del sys.modules["megatron.core"]
        find_accelerator("npu").prepare_megatron({"moe_permute_fusion": True})
        after_torch_npu, flags, settings = import_module("mindspeed.megatron_adaptor").seen
    assert (after_torch_npu, flags, sys.argv[1:]) == (True, [], ["--node-id=7"])
    assert settings["use_flash_attn"] is settings["moe_permute_fusion"] is True


def test_an_npu_rank_sets_its_ports_and_picks_its_chip():
    torch_npu = (modules := modules_of_torch_npu())["torch_npu"]
    with patch.dict(sys.modules, modules), patch.dict(os.environ, ASCEND_RT_VISIBLE_DEVICES="4,5"):
        find_accelerator("npu").take_device("5")
        assert os.environ["HCCL_HOST_SOCKET_PORT_RANGE"] == "61640-61703"
    torch_npu.npu.set_device.assert_called_once_with(1)
    assert torch_npu.npu.config.allow_internal_format is False


def test_by_default_torchs_module_for_the_device_synchronizes_and_frees_memory():
    with patch.object(torch, "cuda") as module:
        find_accelerator("cuda").synchronize()
        find_accelerator("cuda").release_memory()
    assert [name for name, _, _ in module.method_calls] == ["synchronize", "empty_cache"]


def test_a_recipes_own_ports_stay():
    own = {"HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050"}
    variables = runtime_env("python", Path("code"), JobVariables(fixed=own))["env_vars"] | own
    with patch.dict(sys.modules, modules_of_torch_npu()), patch.dict(os.environ, variables):
        find_accelerator("npu").take_device("0")
        ranges = [os.environ[f"HCCL_{side}_SOCKET_PORT_RANGE"] for side in ("HOST", "NPU")]
    assert ranges == ["60000-60050", "63100-63163"]


def test_transformers_finds_no_torch_npu_in_a_driver(tmp_path, monkeypatch):
    from transformers.utils import import_utils

    (tmp_path / "torch_npu.py").write_text("raise ImportError('libascend_hal.so')")
    monkeypatch.syspath_prepend(tmp_path)
    look = import_utils.is_torch_npu_available.__wrapped__
    with patch.dict(sys.modules):
        with pytest.raises(ImportError):
            look()
        find_accelerator("npu").prepare_driver()
        assert not look()
