"""Megatron's GPTModel, configured from a Hugging Face config and fed with packed rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_config import TransformerConfig

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.config import ModelShape, Rope
from reprise.engines.models.layouts import expert_tensor_ranks, padded_vocabulary
from reprise.engines.trainers.attention import Segments
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.forward_backward import own_part
from reprise.engines.trainers.megatron.layers import Row, block_spec
from reprise.engines.trainers.megatron.raw import raw_settings_of
from reprise.engines.trainers.packing import Packed

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Train

# The router looks for this name, which Megatron defines only where Transformer Engine is installed.
vars(moe_utils).setdefault("te_general_gemm", None)

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective"},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


class Policy(GPTModel):
    """Takes positions from its input, and ends before the output layer: prompt tokens need no logits."""

    def __init__(self, rope: Rope, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, position_embedding_type="none", **options)
        # In float32 and in this order, to round as transformers and SGLang do.
        frequencies = 1 / rope.base ** (torch.arange(len(rope.stretches)) / len(rope.stretches))
        self.register_buffer("frequencies", (frequencies * torch.tensor(rope.stretches)).repeat(2), persistent=False)

    def _preprocess(self, input_ids: torch.Tensor, position_ids: torch.Tensor, **options: Any) -> tuple[Any, ...]:
        embedded, _, *rest = super()._preprocess(input_ids, position_ids, **options)
        return embedded, position_ids[0, :, None, None] * self.frequencies, *rest

    def _postprocess(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        if not self.post_process:
            return hidden_states
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states)

    @property
    def output_weight(self) -> torch.Tensor:
        if self.share_embeddings_and_output_weights:
            return self.shared_embedding_or_output_weight()
        return self.output_layer.weight


def forward_packed(model: torch.nn.Module, packed: Packed) -> torch.Tensor:
    """Hidden states of this rank's part, shaped [tokens, 1, hidden]."""
    # Given the segments' bounds, Megatron would work out positions of its own.
    segments = Segments(packed.lengths, packed.prefixes, packed.token_ids.device)
    part = own_part(packed, parallel_state.get_context_parallel_group())
    row = Row(qkv_format="thd", segments=segments, experts=None if packed.experts is None else packed.experts[part])
    token_ids, positions = packed.token_ids[None, part], packed.positions[None, part]
    return model(token_ids, positions, attention_mask=None, packed_seq_params=row)


def build_policy(shape: ModelShape, settings: TrainerSettings) -> Policy:
    train, raw = settings.train, raw_settings_of(settings)["model"]
    config = _config(shape, train, getattr(torch, settings.precision), raw)
    for name, text in train.raw.items():
        if (name := name.replace("-", "_")) in raw and (held := getattr(config, name)) != raw[name]:
            raise InputError(f"`train.raw.{name}` is {text}, but Megatron changed it to {held}. Remove it.")
    policy = Policy(
        shape.rope,
        config,
        block_spec(shape, config, find_accelerator(settings.accelerator)),
        vocab_size=padded_vocabulary(shape, train.parallel),
        max_sequence_length=shape.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=shape.tied,
    )
    policy.model_type = ModelType.encoder_or_decoder
    for parameter in policy.parameters():
        parameter.data = parameter.data.to(config.params_dtype)  # a vendor's norm may take no notice of that
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return policy


def _leave_uninitialised(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _config(shape: ModelShape, train: Train, dtype: torch.dtype, raw: dict[str, Any]) -> TransformerConfig:
    layout, experts = train.parallel, {}
    if shape.experts:
        experts = {
            "num_moe_experts": shape.experts.count,
            "moe_ffn_hidden_size": shape.intermediate,
            "moe_router_topk": shape.experts.per_token,
            # A softmax over the chosen experts alone is the renormalised one.
            "moe_router_pre_softmax": not shape.experts.renormalised,
            "moe_router_dtype": "fp32",
            # A balancing loss would make the update depend on how the batch is cut.
            "moe_router_load_balancing_type": "none",
            "expert_model_parallel_size": layout.expert,
            "expert_tensor_parallel_size": expert_tensor_ranks(layout),
        }
    return TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_dim,
        softmax_scale=shape.rope.attention_factor**2 / shape.head_dim**0.5,
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_epsilon,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=shape.qkv_bias,
        qk_layernorm=shape.qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        sequence_parallel=layout.tensor > 1,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even without experts
        # `perform_initialization=False` would also leave off the marks that the gradient norm needs.
        init_method=_leave_uninitialised,
        output_layer_init_method=_leave_uninitialised,
        embedding_init_method=_leave_uninitialised,
        # Gradients are summed over micro-batches and ranks. The loss carries its own weights.
        calculate_per_token_loss=True,
        # A key for each layer, so that a checkpoint can be read one small tensor at a time.
        hetereogenous_dist_checkpoint=True,
        **experts,
        **_RECOMPUTE[train.recompute] | raw,
    )
