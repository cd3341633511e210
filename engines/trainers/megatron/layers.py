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
from reprise.engines.models.config import ModelShape
from reprise.engines.trainers.attention import SegmentAttention, Segments


# JOINED: Puts attention over segments where Megatron's own would be, which knows no row with shared prompts.
@dataclass(kw_only=True)
class Row(PackedSeqParams):
    segments: Segments
    experts: torch.Tensor | None
    """Of this context rank's part."""


class CoreAttention(torch.nn.Module):
    def __init__(self, accelerator: Accelerator, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self._attend = SegmentAttention(accelerator, softmax_scale)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, packed_seq_params: Row, **__: Any
    ) -> torch.Tensor:
        return self._attend(query, key, value, packed_seq_params.segments, parallel_state.get_context_parallel_group())


# JOINED: The modules that a layer is built of: Transformer Engine's where the accelerator has it, else Megatron's own.
class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        # Tells Megatron that each tensor-parallel rank has only a part of this weight's gradient.
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


def block_spec(shape: ModelShape, config: TransformerConfig, accelerator: Accelerator) -> TransformerBlockSubmodules:
    spec, final_norm = (_transformer_engine if accelerator.has_transformer_engine else _plain)(shape, config)
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = partial(CoreAttention, accelerator)
    if shape.output_bias:
        attention.linear_proj = _with_bias(attention.linear_proj)
    return TransformerBlockSubmodules(layer_specs=[spec] * get_num_layers_to_build(config), layer_norm=final_norm)


def _transformer_engine(shape: ModelShape, config: TransformerConfig) -> tuple[ModuleSpec, type]:
    from megatron.core.extensions.transformer_engine import TENorm

    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=config.num_moe_experts, moe_grouped_gemm=config.moe_grouped_gemm, qk_layernorm=shape.qk_norm
    )
    return spec, TENorm


def _plain(shape: ModelShape, config: TransformerConfig) -> tuple[ModuleSpec, type]:
    """Its stock norms refuse sequence parallelism."""
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=config.num_moe_experts, normalization="RMSNorm")
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    if shape.qk_norm:
        attention = spec.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    if shape.experts:
        del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]  # Transformer Engine's spec has none
    return spec, RMSNorm


def _with_bias(linear: Any) -> type:
    """Megatron's one setting for biases would give them to the feed-forward layers too."""

    class Biased(linear):
        def __init__(self, *sizes: int, **options: Any) -> None:
            super().__init__(*sizes, **options | {"bias": True})

    return Biased
