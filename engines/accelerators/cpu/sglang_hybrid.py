"""The kernels that SGLang's Qwen3.5 calls on a CPU, in torch. The delta rule itself is transformers'."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, rms_norm, silu, softplus


def supply_kernels() -> ModuleType:
    """Puts some kernels in `torch.ops`, where SGLang's imports look. Returns the rest, as `sgl_kernel.mamba`."""
    operators: dict[str, Callable[..., Any]] = {
        "fused_sigmoid_mul_cpu": lambda x, gate: x.mul_(gate.reshape(x.shape).sigmoid()),
        "fused_qk_gemma_rmsnorm_cpu": _norms,
        "fused_qk_gemma_rmsnorm_with_gate_cpu": _norms_and_gate,
        "fused_qkvzba_split_reshape_cat_contiguous_cpu": _split_projections,
        "fused_gdn_gating_cpu": _gates,
        "fused_sigmoid_gating_delta_rule_update_cpu": _delta_rule_of_single_tokens,
    }
    vars(torch.ops.sgl_kernel).update(operators)
    module = ModuleType("sgl_kernel.mamba")
    vars(module).update(
        causal_conv1d_fn_cpu=_convolve,
        causal_conv1d_update_cpu=_convolve_single_tokens,
        chunk_gated_delta_rule_cpu=_delta_rule,
    )
    return module


def gated_norm(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
    return (rms_norm(x.float(), x.shape[-1:], layer.weight.float(), layer.eps) * silu(gate.float())).to(x.dtype)


def add_shared_expert(states: Tensor, gate: Tensor, shared: Tensor, total: Tensor) -> None:
    total.addcmul_((states @ gate).sigmoid()[:, None], shared)


def with_unpadded_heads(config: Any, *_: Any) -> Any:
    """SGLang would pad layers to the tiles of its compiled kernels, and then cannot load the weights of every model."""
    text = config.hf_text_config
    for name in ("linear_num_key_heads", "linear_num_value_heads"):
        if hasattr(text, name):
            setattr(text, f"{name}_cpu", getattr(text, name))
    return config


def _norms(query: Tensor, key: Tensor, of_query: Tensor, of_key: Tensor, eps: float, width: int) -> list[Tensor]:
    return [
        rms_norm(x.reshape(-1, width).float(), (width,), 1 + weight.float(), eps).to(x.dtype)
        for x, weight in ((query, of_query), (key, of_key))
    ]


def _norms_and_gate(
    both: Tensor, key: Tensor, of_query: Tensor, of_key: Tensor, eps: float, width: int, heads: int
) -> list[Tensor]:
    query, gate = both.unflatten(1, (heads, 2, width)).unbind(2)
    return [*_norms(query, key, of_query, of_key, eps, width), gate.contiguous()]


def _split_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_width: int, value_width: int
) -> list[Tensor]:
    qkv, z = qkvz.tensor_split([2 * key_heads * key_width + value_heads * value_width], dim=1)
    return [qkv, z.unflatten(1, (value_heads, value_width)), *ba.chunk(2, dim=1)]


def _gates(log_rate: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the state's decay, and the strength of each write."""
    return (-log_rate.float().exp() * softplus(a.float() + bias))[None], b.sigmoid()[None]


def _requests(bounds: Tensor, slots: Tensor) -> Iterator[tuple[slice, int]]:
    return zip((slice(*each) for each in pairwise(bounds.tolist())), slots.tolist(), strict=True)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: Any,
) -> Tensor:
    """`x` is shaped [channels, tokens]. A slot holds its request's last few tokens."""
    outputs = []
    for (tokens, slot), goes_on in zip(_requests(query_start_loc, cache_indices), has_initial_state, strict=True):
        before = conv_states[slot] if goes_on else torch.zeros_like(conv_states[slot])
        window = torch.cat([before.to(x.dtype), x[:, tokens]], dim=1)
        conv_states[slot] = window[:, -before.shape[1] :]
        outputs.append(conv1d(window, weight[:, None], bias, groups=len(x)))
    return silu(torch.cat(outputs, dim=1))


def _convolve_single_tokens(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, _: str, conv_state_indices: Tensor
) -> Tensor:
    window = torch.cat([states[conv_state_indices].to(x.dtype), x[:, :, None]], dim=2)
    states[conv_state_indices] = window[:, :, 1:].to(states.dtype)
    return silu(conv1d(window, weight[:, None], bias, groups=x.shape[1])[:, :, 0])


def _delta_rule(
    *, initial_state: Tensor, cu_seqlens: Tensor, initial_state_indices: Tensor, **inputs: Tensor
) -> tuple[Tensor, None, None]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as rule

    outputs = [
        _advance(rule, initial_state, [slot], *(inputs[name][:, tokens] for name in ("q", "k", "v", "g", "beta")))
        for tokens, slot in _requests(cu_seqlens, initial_state_indices)
    ]
    return torch.cat(outputs, dim=1), None, None


def _delta_rule_of_single_tokens(
    *, initial_state_source: Tensor, initial_state_indices: Tensor, **inputs: Tensor
) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule as rule

    gates = _gates(*(inputs[name] for name in ("A_log", "a", "b", "dt_bias")))
    by_request = (each.transpose(0, 1) for each in (inputs["q"], inputs["k"], inputs["v"], *gates))
    return _advance(rule, initial_state_source, initial_state_indices, *by_request).transpose(0, 1)


def _advance(
    rule: Callable[..., Any], states: Tensor, slots: Any, query: Tensor, key: Tensor, value: Tensor, *gates: Tensor
) -> Tensor:
    """Inputs are shaped [requests, tokens, heads, width]. Only this reads a state, so the order of its axes is free."""
    query, key = (each.repeat_interleave(value.shape[2] // each.shape[2], dim=2) for each in (query, key))
    before = states[slots].view(len(value), value.shape[2], key.shape[3], value.shape[3])
    output, after = rule(
        query, key, value, *gates, initial_state=before, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    states[slots] = after.reshape(len(value), *states.shape[1:]).to(states.dtype)
    return output
