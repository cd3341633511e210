"""What a model family must say about itself, and the plain decoder that every family starts from.

To add a family, subclass `FamilyConfig` in a new file, override what differs, and list the class in `FAMILIES`.
Training, weight sync, conversion, planning, rehearsal and the tests against transformers follow from that.
The control plane reads these files too, so they import neither torch nor Megatron.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.rope import Rope
from reprise.engines.models.weight_map import EMBEDDING, HEAD, Shape, Weight

Json = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class FamilyConfig(ModelConfig):
    """A decoder with grouped-query attention, rotary positions, SwiGLU, and an RMSNorm before each block."""

    norm_epsilon: float
    rope: Rope

    defaults: ClassVar[Json] = {}
    """What transformers assumes for keys that config.json leaves out."""
    partial_rotary: ClassVar[bool] = False
    """Whether the family follows `partial_rotary_factor`. If not, a config that sets it is refused."""

    @classmethod
    def unsupported(cls, config: Json) -> dict[str, object]:
        """Features that the trainer or the generator would get wrong, each with whether config.json has it."""
        return {}

    @classmethod
    def read(cls, config: Json) -> dict[str, Any]:
        """The fields that this family reads from config.json itself. They replace those that all families share."""
        return {"intermediate": positive(config, "intermediate_size")}

    def megatron_settings(self) -> dict[str, Any]:
        """Fields of Megatron's TransformerConfig. They replace those that follow from the dimensions."""
        return {}

    def adapt_layer(self, layer: Any, new_norm: Callable[[], Any]) -> None:
        """Changes a TransformerLayer that Megatron has built. `new_norm` makes an RMSNorm of the hidden size."""

    def weight_map(self) -> list[Weight]:
        table, in_a_layer = (self.vocabulary, self.hidden), self.layer_weights()
        weights = [Weight("embedding.word_embeddings.weight", {EMBEDDING: table}, axis=0)]
        for layer in range(self.layers):
            weights += [weight.prefixed(f"decoder.layers.{layer}.", f"model.layers.{layer}.") for weight in in_a_layer]
        weights.append(Weight("decoder.final_layernorm.weight", {"model.norm.weight": (self.hidden,)}))
        if not self.tied:
            weights.append(Weight("output_layer.weight", {HEAD: table}, axis=0))
        return weights

    def layer_weights(self) -> list[Weight]:
        """The weight map of one layer, with the names that both sides use within a layer."""
        return [
            *self.attention_weights(),
            Weight("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": (self.hidden,)}),
            *(weight.prefixed("mlp.", "mlp.") for weight in self.mlp_weights()),
        ]

    def attention_weights(self) -> list[Weight]:
        hidden = self.hidden
        rows = {"q": self.heads * self.head_dim} | dict.fromkeys("kv", self.kv_heads * self.head_dim)
        qkv: dict[str, Shape] = {f"self_attn.{x}_proj.weight": (rows[x], hidden) for x in "qkv"}
        weights = [
            Weight("linear_qkv.layer_norm_weight", {"input_layernorm.weight": (hidden,)}),
            Weight("linear_qkv.weight", qkv, axis=0, groups=self.kv_heads),
            Weight("linear_proj.weight", {"self_attn.o_proj.weight": (hidden, rows["q"])}, axis=1),
        ]
        if self.qkv_bias:
            biases: dict[str, Shape] = {f"self_attn.{x}_proj.bias": (rows[x],) for x in "qkv"}
            weights.append(Weight("linear_qkv.bias", biases, axis=0, groups=self.kv_heads))
        if self.output_bias:
            weights.append(Weight("linear_proj.bias", {"self_attn.o_proj.bias": (hidden,)}))
        if self.qk_norm:
            weights += [Weight(f"{x}_layernorm.weight", {f"self_attn.{x}_norm.weight": (self.head_dim,)}) for x in "qk"]
        return [weight.prefixed("self_attention.", "") for weight in weights]

    def mlp_weights(self) -> list[Weight]:
        hidden, inner = self.hidden, self.intermediate
        return [
            Weight("linear_fc1.weight", {f"{x}_proj.weight": (inner, hidden) for x in ("gate", "up")}, axis=0),
            Weight("linear_fc2.weight", {"down_proj.weight": (hidden, inner)}, axis=1),
        ]


def positive(config: Json, *names: str) -> int:
    """The value of the first of these keys that the config has. It must be a whole number above 0."""
    name = next((name for name in names if config.get(name) is not None), names[0])
    if not isinstance(config[name], int) or config[name] < 1:
        raise ValueError(f"{name} is {config[name]!r}")
    return config[name]
