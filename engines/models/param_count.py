"""Counts a model's parameters, as transformers would build them, from its config alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reprise.artifacts.recipe.sections.train import Lora
from reprise.engines.models.architecture import LinearAttention, ModelConfig
from reprise.engines.models.config import read_model_config
from reprise.engines.models.families.base import FamilyConfig
from reprise.engines.models.weight_map import Shape


class UncountableError(Exception):
    """Says why a model's parameters cannot be counted. The model may still train."""


@dataclass(frozen=True, eq=False)
class Layer:
    linears: Mapping[str, Shape]
    """The outputs and inputs of each linear layer, by the names that `train.lora.targets` takes."""
    experts: int
    rest: int
    """Norms, biases and the router, which tensor parallelism leaves whole."""
    norms: int = 2
    """How many norms the hidden states pass."""
    has_state: bool = False
    """Whether it has linear attention."""

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.linears.values())) + self.experts + self.rest

    def adapters(self, lora: Lora) -> int:
        """The parameters that LoRA adds."""
        return lora.rank * sum(sum(shape) for name, shape in self.linears.items() if name in (lora.targets or [name]))


@dataclass(frozen=True, eq=False)
class ParamCount:
    config: ModelConfig
    layers: tuple[Layer, ...]

    @property
    def embedding(self) -> int:
        """The output layer has as many."""
        return self.config.vocabulary * self.config.hidden

    @property
    def tower(self) -> int:
        if not (tower := self.config.tower):
            return 0
        hidden, inner, merged = tower.hidden, tower.intermediate, tower.hidden * tower.patches_per_token
        embedding = (tower.patch_values + 1 + tower.positions) * hidden
        block = 4 * hidden + 4 * (hidden + 1) * hidden + (hidden + 1) * inner + (inner + 1) * hidden
        merger = (merged + 1) * (merged + tower.output)
        return embedding + tower.depth * block + merger + 2 * hidden + tower.deepstack_layers * (merger + 2 * merged)

    @property
    def outside_layers(self) -> int:
        return self.embedding * (2 - self.config.tied) + self.config.hidden + self.tower

    @cached_property
    def parameters(self) -> int:
        return self.outside_layers + sum(layer.size for layer in self.layers)


def count_parameters(folder: Path) -> ParamCount:
    model = read_model_config(folder)
    if isinstance(model, FamilyConfig):
        return ParamCount(model, (_layer_of_weight_map(model),) * model.layers)
    if model.uncountable:
        raise UncountableError(model.uncountable)
    with_state = (_linear_attention_layer(model, model.linear),) * model.linear.layers if model.linear else ()
    return ParamCount(model, (_attention_layer(model),) * (model.layers - len(with_state)) + with_state)


def _layer_of_weight_map(model: FamilyConfig) -> Layer:
    weights = model.layer_weights()
    matrices = [each for each in weights if each.axis is not None and each.expert is None and len(each.shape) == 2]
    experts = sum(each.size for each in weights if each.expert is not None)
    return Layer(
        linears={name.split(".")[-2]: shape for each in matrices for name, shape in each.parts.items()},
        experts=experts,
        rest=sum(each.size for each in weights) - experts - sum(each.size for each in matrices),
        norms=sum(name.endswith("layernorm.weight") for each in weights for name in each.parts),
    )


def _attention_layer(model: ModelConfig) -> Layer:
    hidden, queries, keys = model.hidden, model.heads * model.head_dim, model.kv_heads * model.head_dim
    outputs = {"q_proj": queries * (1 + model.gated_attention), "k_proj": keys, "v_proj": keys}
    rest = model.qkv_bias * sum(outputs.values()) + model.output_bias * hidden + model.qk_norm * 2 * model.head_dim
    linears: dict[str, Shape] = {name: (size, hidden) for name, size in outputs.items()}
    return _with_feed_forward(model, linears | {"o_proj": (hidden, queries)}, rest, has_state=False)


def _linear_attention_layer(model: ModelConfig, linear: LinearAttention) -> Layer:
    heads, values = linear.value_heads, linear.value_heads * linear.value_dim
    mixed = 2 * linear.key_heads * linear.key_dim + values
    outputs = {"in_proj_qkv": mixed, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
    rest = mixed * linear.convolution + 2 * heads + linear.value_dim
    linears: dict[str, Shape] = {name: (size, model.hidden) for name, size in outputs.items()}
    return _with_feed_forward(model, linears | {"out_proj": (model.hidden, values)}, rest, has_state=True)


def _with_feed_forward(model: ModelConfig, linears: dict[str, Shape], rest: int, has_state: bool) -> Layer:
    hidden, experts = model.hidden, model.experts.count if model.experts else 0
    if inner := model.shared_intermediate if experts else model.intermediate:
        linears |= {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        linears |= {"shared_expert_gate": (1, hidden)} if experts else {}
    return Layer(linears, experts * 3 * hidden * model.intermediate, rest + (2 + experts) * hidden, has_state=has_state)
