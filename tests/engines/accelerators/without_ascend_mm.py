"""Stands in for the kernels that MindSpeed-MM's models call, so that their own source can run on a CPU.

The kernels follow torch_npu's documentation. This proves nothing about hardware.
"""

import importlib
import os
import sys
from types import SimpleNamespace

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import rotate_half, torch_chunk_gated_delta_rule

from reprise.engines.accelerators.cpu.accelerator import Cpu
from reprise.engines.accelerators.npu.accelerator import Npu
from tests.engines.accelerators import without_ascend
from tests.engines.accelerators.torch_npu_stand_in import modules_of_torch_npu

SOURCES = "MINDSPEED_MM_SOURCES"


def npu_rotary_mul(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def npu_moe_token_permute(tokens, experts):
    order = experts.flatten().argsort(stable=True)
    return tokens[order // experts.shape[1]], order.argsort()


def npu_moe_token_unpermute(permuted, places, probs):
    return (permuted[places].view(*probs.shape, -1) * probs[..., None]).sum(dim=1)


def chunk_gated_delta_rule(*inputs, cu_seqlens, skip_recompute, **options):
    assert (cu_seqlens, skip_recompute) == (None, False)
    return torch_chunk_gated_delta_rule(*inputs, **options)


def build_as_an_npu_does(fused):
    """From here on, `cpu` builds FSDP's models as `npu` does. `fused` takes bfloat16's kernels in any precision."""
    importlib.import_module("accelerate")  # it would take the stand-in for a real device
    sys.path += os.environ[SOURCES].split(os.pathsep)
    kernels = (*without_ascend.KERNELS, npu_rotary_mul, npu_moe_token_permute, npu_moe_token_unpermute)
    sys.modules.update(modules_of_torch_npu(*kernels))
    torch.npu = sys.modules["torch_npu.npu"]
    triton_kernels = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    sys.modules["mindspeed_mm.fsdp.ops.gdn.chunk_gated_delta_rule"] = triton_kernels
    histc = torch.histc  # the CPU's counts no integers
    torch.histc = lambda values, **options: histc(values.float(), **options).long()

    Cpu.attention_kernel = Npu.attention_kernel
    Cpu.vendors_skeleton = lambda _, folder, precision: Npu().vendors_skeleton(
        folder, "bfloat16" if fused else precision
    )
