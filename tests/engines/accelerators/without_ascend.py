"""Stands in for torch_npu, so that MindSpeed's own source and our calls to it can run on a CPU.

The kernels follow torch_npu's documentation, and refuse what it says they refuse. This proves nothing about hardware.
"""

import importlib
import logging
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder, SourceFileLoader
from itertools import pairwise
from unittest.mock import MagicMock

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from reprise.engines.accelerators.cpu import megatron_adaptor as cpu_adaptor
from reprise.engines.accelerators.cpu.accelerator import Cpu
from reprise.engines.accelerators.npu.accelerator import Npu
from tests.engines.accelerators.torch_npu_stand_in import modules_of_torch_npu


def aligned_bottom_right(query_bounds, key_bounds, query, key, value, scale):
    assert (query_bounds[0], key_bounds[0], query_bounds[-1], key_bounds[-1]) == (0, 0, len(query), len(key))
    outputs = []
    for queries, keys in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        q, k, v = (each.transpose(0, 1) for each in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]))
        visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        outputs.append(scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1).contiguous()


def npu_fusion_attention(query, key, value, heads, layout, *, atten_mask, scale, sparse_mode, keep_prob, **options):
    assert (layout, sparse_mode, heads, keep_prob) == ("TND", 3, query.shape[1], 1)
    assert torch.equal(atten_mask, ~torch.ones(2048, 2048, dtype=torch.bool).tril())
    bounds = ([0, *options.pop(name)] for name in ("actual_seq_qlen", "actual_seq_kvlen"))
    return (aligned_bottom_right(*bounds, query, key, value, scale),)


def npu_rms_norm(x, weight, epsilon):
    assert x.dtype == weight.dtype
    return (weight * torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon).to(x.dtype),)


def npu_swiglu(x, dim):
    gate, up = x.chunk(2, dim)
    return silu(gate) * up


def npu_grouped_matmul(inputs, weights, *, bias, group_list, split_item, group_type, group_list_type):
    assert (bias, group_list_type) == (None, 1)
    (x,), sizes = inputs, group_list.tolist()
    if group_type == 0:
        weights = weights[0] if weights[0].dim() == 3 else weights
        return [torch.cat([part @ weight for part, weight in zip(x.split(sizes), weights, strict=True)])]
    return [torch.stack([a @ b for a, b in zip(x.split(sizes, dim=1), weights[0].split(sizes), strict=True)])]


KERNELS = (npu_fusion_attention, npu_rms_norm, npu_swiglu, npu_grouped_matmul)


def _on_host(factory):
    return lambda *sizes, device=None, **options: factory(*sizes, **options)


class _FinderOfMindSpeed(MetaPathFinder):
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith(("mindspeed.", "megatron.")) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cpu_adaptor._Loader(name, spec.loader.path)
        return spec


def make_the_cpu_an_npu(settings):
    """From here on, `cpu` builds its model as `npu` does. MindSpeed sees the torch that the CPU gives Megatron."""
    for module in ("torch._dynamo", "torch.distributed.checkpoint", "transformers.modeling_utils"):
        importlib.import_module(module)  # each would take the stand-in for a real device
    sys.modules.update(modules_of_torch_npu(*KERNELS))
    torch.npu = sys.modules["torch_npu.npu"]
    sys.modules["acl"] = MagicMock(__spec__=None)  # CANN's own module, which the experts' patches import
    sys.modules["torch_npu.utils.collect_env"].get_cann_version.return_value = "9.0.0"
    # These compile kernels for the chip, of layers that no model here has.
    for name in (
        "core.ssm.chunk_gated_delta_rule",
        "ops.triton.l2norm",
        "op_builder",
        "ops.npu_all_to_all_all_gather_bmm",
        "ops.npu_bmm_reduce_scatter_all_to_all",
        "ops.gmm",
    ):
        sys.modules[f"mindspeed.{name}"] = MagicMock(__spec__=None)
    overlay = cpu_adaptor._MEGATRONS_TORCH
    vars(overlay).update({name: _on_host(getattr(torch, name)) for name in cpu_adaptor._FACTORIES}, npu=overlay.cuda)
    sys.meta_path.insert(0, _FinderOfMindSpeed())
    cpu_adaptor._adapt_tensor_methods()

    Npu().prepare_megatron(settings)
    cpu_adaptor._replace_functions()
    logging.disable(logging.INFO)
    for name in ("has_transformer_engine", "megatron_settings", "attention_kernel", "release_memory"):
        setattr(Cpu, name, getattr(Npu, name))
