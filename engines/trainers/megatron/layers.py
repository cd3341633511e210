"""The modules that a layer is built of: Transformer Engine's where the accelerator has it, and our packed attention."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.families.base import FamilyConfig
from reprise.engines.trainers.ops.attention import SegmentAttention, Segments


@dataclass(kw_only=True)
class PackedRow(PackedSeqParams):
    segments: Segments
    experts: torch.Tensor | None
    """The generator's choice of experts, for this context-parallel rank's tokens."""


class CoreAttention(torch.nn.Module):
    """Replaces Megatron's own, which cannot handle a row with shared prompts."""

    def __init__(self, accelerator: Accelerator, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self._attend = SegmentAttention(accelerator, softmax_scale)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: PackedRow,
        **__: Any,
    ) -> torch.Tensor:
        segments, group = packed_seq_params.segments, parallel_state.get_context_parallel_group()
        # Megatron's second axis is a batch, of one row.
        return self._attend(query.squeeze(1), key.squeeze(1), value.squeeze(1), segments, group).flatten(1)[:, None]


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Tells Megatron that each tensor-parallel rank has only a part of this weight's gradient.
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


def block_spec(model: FamilyConfig, config: TransformerConfig, accelerator: Accelerator) -> TransformerBlockSubmodules:
    spec, final_norm = (_transformer_engine if accelerator.has_transformer_engine else _plain)(model, config)
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = partial(CoreAttention, accelerator)
    if model.output_bias:
        attention.linear_proj = _with_bias(attention.linear_proj)
    return TransformerBlockSubmodules(layer_specs=[spec] * get_num_layers_to_build(config), layer_norm=final_norm)


def _transformer_engine(model: FamilyConfig, config: TransformerConfig) -> tuple[ModuleSpec, type]:
    from megatron.core.extensions.transformer_engine import TENorm

    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=config.num_moe_experts, moe_grouped_gemm=config.moe_grouped_gemm, qk_layernorm=model.qk_norm
    )
    return spec, TENorm


def _plain(model: FamilyConfig, config: TransformerConfig) -> tuple[ModuleSpec, type]:
    """Megatron's own layers, with our RMSNorm, since its stock norms refuse sequence parallelism."""
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=config.num_moe_experts, normalization="RMSNorm")
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    if model.qk_norm:
        attention = spec.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    if model.experts:
        del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]  # Transformer Engine's spec has none
    return spec, RMSNorm


def _with_bias(linear: Any) -> type:
    """Megatron's one setting for biases would give them to the feed-forward layers too."""

    class Biased(linear):
        def __init__(self, *sizes: int, **options: Any) -> None:
            super().__init__(*sizes, **options | {"bias": True})

    return Biased
