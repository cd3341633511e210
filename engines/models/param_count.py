"""Counts a model's parameters, as transformers would build them, from its config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from reprise.artifacts.files.model_files import read_json
from reprise.artifacts.recipe.schema import Lora
from reprise.engines.models.config import (
    ARCHITECTURES,
    ModelConfig,
    ModelShape,
    explaining,
    positive,
    read_model_config,
)

_ATTENTION = ("num_key_value_heads", "head_dim")
_LINEAR = ("layer_types", "linear_conv_kernel_dim", "linear_num_key_heads", "linear_num_value_heads")
_HYBRID = (*_ATTENTION, *_LINEAR, "linear_key_head_dim", "linear_value_head_dim")
# With the keys that a config must have, because each architecture has a default of its own for them.
_WITHOUT_A_WEIGHT_MAP = {
    "mistral": ("num_key_value_heads", "intermediate_size"),
    "mixtral": ("num_key_value_heads", "intermediate_size", "num_local_experts"),
    "qwen3_vl": (*_ATTENTION, "intermediate_size"),
    "qwen3_vl_moe": (*_ATTENTION, "moe_intermediate_size"),
    "qwen3_5": (*_HYBRID, "intermediate_size"),
    "qwen3_5_moe": (*_HYBRID, "moe_intermediate_size", "shared_expert_intermediate_size"),
}
_TOWER = ("depth", "hidden_size", "intermediate_size", "out_hidden_size", "num_position_embeddings", "patch_size")
_TOWER_KEYS = (*_TOWER, "in_channels", "temporal_patch_size", "spatial_merge_size")


class UncountableError(Exception):
    """Says why. The model may still train."""


@dataclass(frozen=True, eq=False)
class Layer:
    linears: Mapping[str, tuple[int, int]]
    """Outputs and inputs, by the names that `train.lora.targets` takes."""
    experts: int
    rest: int
    """Norms, biases, the router: what tensor parallelism leaves whole."""
    has_state: bool = False

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.linears.values())) + self.experts + self.rest

    def adapters(self, lora: Lora) -> int:
        return lora.rank * sum(sum(shape) for name, shape in self.linears.items() if name in (lora.targets or [name]))


@dataclass(frozen=True)
class Tower:
    size: int
    depth: int
    hidden: int
    intermediate: int
    patches_per_token: int


@dataclass(frozen=True, eq=False)
class ParamCount:
    model_config: ModelConfig
    layers: tuple[Layer, ...]
    tied: bool
    qk_norm: bool
    tower: Tower | None = None
    convolution: int = 0
    """How many tokens the one before linear attention sees."""

    @property
    def table(self) -> int:
        """The embedding, or the output layer."""
        return self.model_config.vocabulary * self.model_config.hidden

    @property
    def outside_layers(self) -> int:
        return self.table * (2 - self.tied) + self.model_config.hidden + (self.tower.size if self.tower else 0)

    @cached_property
    def parameters(self) -> int:
        return self.outside_layers + sum(layer.size for layer in self.layers)


def count_parameters(folder: Path) -> ParamCount:
    model, whole = read_model_config(folder), read_json(path := folder / "config.json")
    if isinstance(model, ModelShape):
        layer = _layer(model, *_attention(model, model.qkv_bias, model.output_bias, model.qk_norm))
        return ParamCount(model, (layer,) * model.layers, model.tied, model.qk_norm)
    kind, text = str(whole.get("model_type")), whole.get("text_config") or whole
    if (keys := _WITHOUT_A_WEIGHT_MAP.get(kind.removesuffix("_text"))) is None:
        known = ", ".join([*ARCHITECTURES, *_WITHOUT_A_WEIGHT_MAP])
        raise UncountableError(f"the tensors of `{kind}` are not known, only those of {known}")
    _require_keys(text, *keys, *["num_experts"] * ("moe" in kind and not model.experts))
    if model.experts and (text.get("mlp_only_layers") or text.get("decoder_sparse_step", 1) != 1):
        raise UncountableError("the model mixes dense layers and layers of experts")
    is_qwen = kind.startswith("qwen")
    has_bias = is_qwen and bool(text.get("attention_bias"))
    with explaining(path):
        layers = (_layer(model, *_attention(model, has_bias, has_bias, is_qwen)),) * model.layers
        if convolution := positive(text, "linear_conv_kernel_dim") if model.linear else 0:
            stateful = _layer(model, *_linear_attention(model, convolution), has_state=True)
            layers = tuple(stateful if each == "linear_attention" else layers[0] for each in text["layer_types"])
        tower = _tower(whole.get("vision_config") or {}, kind) if is_qwen and not kind.endswith("_text") else None
    return ParamCount(model, layers, bool(whole.get("tie_word_embeddings")), is_qwen, tower, convolution)


def _require_keys(config: dict[str, Any], *keys: str) -> None:
    for key in (key for key in keys if config.get(key) is None):
        raise UncountableError(f"the model's config has no `{key}`")


def _attention(model: ModelConfig, qkv_bias: bool, bias: bool, qk_norm: bool) -> tuple[dict[str, tuple[int, int]], int]:
    hidden, queries, keys = model.hidden, model.heads * model.head_dim, model.kv_heads * model.head_dim
    outputs = {"q_proj": queries * (1 + model.gated_attention), "k_proj": keys, "v_proj": keys}
    rest = qkv_bias * sum(outputs.values()) + bias * hidden + qk_norm * 2 * model.head_dim
    return {name: (size, hidden) for name, size in outputs.items()} | {"o_proj": (hidden, queries)}, rest


def _linear_attention(model: ModelConfig, kernel: int) -> tuple[dict[str, tuple[int, int]], int]:
    linear = model.linear
    assert linear
    heads, values = linear.value_heads, linear.value_heads * linear.value_dim
    mixed = 2 * linear.key_heads * linear.key_dim + values
    outputs = {"in_proj_qkv": mixed, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
    linears = {name: (size, model.hidden) for name, size in outputs.items()} | {"out_proj": (model.hidden, values)}
    return linears, mixed * kernel + 2 * heads + linear.value_dim


def _layer(model: ModelConfig, linears: dict[str, tuple[int, int]], rest: int, has_state: bool = False) -> Layer:
    hidden, experts = model.hidden, model.experts.count if model.experts else 0
    if inner := model.shared_intermediate if experts else model.intermediate:
        linears |= {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        linears |= {"shared_expert_gate": (1, hidden)} if experts else {}
    return Layer(linears, experts * 3 * hidden * model.intermediate, rest + (2 + experts) * hidden, has_state)


def _tower(config: dict[str, Any], kind: str) -> Tower:
    is_stacked = kind.startswith("qwen3_vl")
    _require_keys(config, *_TOWER_KEYS, *["deepstack_visual_indexes"] * is_stacked)
    depth, hidden, inner, output, positions, patch, channels, frames, merge = (positive(config, k) for k in _TOWER_KEYS)
    merged = hidden * merge**2
    embedding = (channels * frames * patch**2 + 1 + positions) * hidden
    block = 4 * hidden + 4 * (hidden + 1) * hidden + (hidden + 1) * inner + (inner + 1) * hidden
    merger = (merged + 1) * (merged + output)
    deeper = len(config["deepstack_visual_indexes"]) * (merger + 2 * merged) if is_stacked else 0
    return Tower(embedding + depth * block + merger + 2 * hidden + deeper, depth, hidden, inner, merge**2)
