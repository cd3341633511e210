"""Megatron's GPTModel, configured from a Hugging Face config and fed with packed rows."""

from __future__ import annotations

from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_config import TransformerConfig

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.families.base import FamilyConfig
from reprise.engines.models.layouts import expert_tensor_ranks, padded_vocabulary
from reprise.engines.models.rope import Rope
from reprise.engines.trainers.base import TrainerSettings
from reprise.engines.trainers.megatron.layers import PackedRow, block_spec
from reprise.engines.trainers.megatron.raw import raw_settings_of
from reprise.engines.trainers.ops.attention import Segments
from reprise.engines.trainers.ops.packing import Packed
from reprise.engines.trainers.worker.forward_backward import own_part

if TYPE_CHECKING:
    from reprise.artifacts.recipe.sections.train import Train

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
        scales = torch.tensor(rope.frequency_scales)
        frequencies = 1 / rope.base ** (torch.arange(len(scales)) / len(scales))
        self.register_buffer("frequencies", (frequencies * scales).repeat(2), persistent=False)

    def _preprocess(self, input_ids: torch.Tensor, position_ids: torch.Tensor, **options: Any) -> tuple[Any, ...]:
        embedded, _, *rest = super()._preprocess(input_ids, position_ids, **options)
        return embedded, position_ids[0, :, None, None, None] * self.frequencies, *rest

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


def init_parallel(settings: TrainerSettings) -> torch.device:
    """Divides the default process group as the layout says, and returns this rank's device."""
    layout = settings.train.parallel
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=expert_tensor_ranks(layout),
        distributed_timeout_minutes=timedelta(seconds=settings.timeout_seconds) / timedelta(minutes=1),
        # Only its own format of optimizer state needs them, and it gives one of them no timeout.
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(settings.seed)
    return torch.device(find_accelerator(settings.accelerator).torch_device)


def forward_packed(model: torch.nn.Module, packed: Packed) -> torch.Tensor:
    """Hidden states of this rank's part, shaped [tokens, 1, hidden]."""
    # To Megatron the row is one sequence. Given the segments' bounds, it would work out positions of its own.
    segments = Segments(packed.lengths, packed.prefixes, packed.token_ids.device)
    part = own_part(packed, parallel_state.get_context_parallel_group())
    row = PackedRow(segments=segments, experts=None if packed.experts is None else packed.experts[part])
    token_ids, positions = packed.token_ids[None, part], packed.positions[None, part]
    return model(token_ids, positions, attention_mask=None, packed_seq_params=row)


def build_policy(model: FamilyConfig, settings: TrainerSettings) -> Policy:
    train, raw = settings.train, raw_settings_of(settings)["model"]
    config = _config(model, train, getattr(torch, settings.precision), raw)
    for name, text in train.raw.items():
        if (name := name.replace("-", "_")) in raw and (held := getattr(config, name)) != raw[name]:
            raise InputError(f"`train.raw.{name}` is {text}, but Megatron changed it to {held}. Remove it.")
    block = block_spec(model, config, find_accelerator(settings.accelerator))
    policy = Policy(
        model.rope,
        config,
        block,
        vocab_size=padded_vocabulary(model, train.parallel),
        max_sequence_length=model.max_positions,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.tied,
    )
    for layer in policy.decoder.layers:
        model.adapt_layer(layer, partial(block.layer_norm, config, model.hidden, model.norm_epsilon))
    policy.model_type = ModelType.encoder_or_decoder
    for parameter in policy.parameters():
        parameter.data = parameter.data.to(config.params_dtype)  # a vendor's norm may take no notice of that
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return policy


def _leave_uninitialised(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _config(model: FamilyConfig, train: Train, dtype: torch.dtype, raw: dict[str, Any]) -> TransformerConfig:
    layout = train.parallel
    settings: dict[str, Any] = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.intermediate,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "softmax_scale": model.rope.attention_factor**2 / model.head_dim**0.5,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_epsilon,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": model.qkv_bias,
        "qk_layernorm": model.qk_norm,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "context_parallel_size": layout.context,
        "sequence_parallel": layout.tensor > 1,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",  # the default refuses variable lengths, even without experts
        # `perform_initialization=False` would also leave off the marks that the gradient norm needs.
        "init_method": _leave_uninitialised,
        "output_layer_init_method": _leave_uninitialised,
        "embedding_init_method": _leave_uninitialised,
        # Gradients are summed over micro-batches and ranks. The loss carries its own weights.
        "calculate_per_token_loss": True,
        # A key for each layer, so that a checkpoint can be read one small tensor at a time.
        "hetereogenous_dist_checkpoint": True,
    }
    if model.experts:
        settings |= {
            "moe_router_dtype": "fp32",
            # A balancing loss would make the update depend on how the batch is cut.
            "moe_router_load_balancing_type": "none",
            "expert_model_parallel_size": layout.expert,
            "expert_tensor_parallel_size": expert_tensor_ranks(layout),
        }
    return TransformerConfig(**settings | model.megatron_settings() | _RECOMPUTE[train.recompute] | raw)
