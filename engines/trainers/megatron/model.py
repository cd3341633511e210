"""Megatron's GPTModel, configured from a Hugging Face config and fed with packed rows."""

from itertools import accumulate
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.shape import ModelShape
from reprise.engines.rl.packing import Packed
from reprise.engines.trainers.megatron.layers import RMSNorm, SegmentAttention, Segments

_VOCABULARY_MULTIPLE = 64


class Policy(GPTModel):
    """Takes positions from its input, and ends before the output layer: prompt tokens need no logits."""

    def _preprocess(self, input_ids: torch.Tensor, position_ids: torch.Tensor, **options: Any) -> tuple[Any, ...]:
        embedded, rotary_table, *rest = super()._preprocess(input_ids, position_ids, **options)
        return embedded, rotary_table[position_ids[0]], *rest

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
    """Hidden states, shaped [tokens, 1, hidden]."""
    bounds = torch.tensor([0, *accumulate(packed.lengths)], dtype=torch.int32, device=packed.token_ids.device)
    longest = int(packed.positions.max()) + 1
    segments = Segments(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        lengths=packed.lengths,
        prefixes=packed.prefixes,
    )
    return model(packed.token_ids[None], packed.positions[None], attention_mask=None, packed_seq_params=segments)


def build_policy(shape: ModelShape, layout: Parallel, dtype: torch.dtype) -> Policy:
    config = _config(shape, layout, dtype)
    multiple = _VOCABULARY_MULTIPLE * layout.tensor
    policy = Policy(
        config,
        _block_spec(config),
        vocab_size=shape.vocabulary + -shape.vocabulary % multiple,
        max_sequence_length=shape.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=shape.tied,
        position_embedding_type="rope",
        rotary_base=shape.rope_base,
    )
    policy.model_type = ModelType.encoder_or_decoder
    for parameter in policy.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return policy


def _leave_uninitialised(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _config(shape: ModelShape, layout: Parallel, dtype: torch.dtype) -> TransformerConfig:
    return TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_epsilon,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=shape.architecture.qkv_bias,
        qk_layernorm=shape.architecture.qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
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
    )


def _block_spec(config: TransformerConfig) -> TransformerBlockSubmodules:
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = SegmentAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return TransformerBlockSubmodules(layer_specs=[spec] * get_num_layers_to_build(config), layer_norm=RMSNorm)
