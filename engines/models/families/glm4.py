"""GLM-4 and GLM-Z1 (`Glm4ForCausalLM`).

Each block's output passes a norm of its own, only a part of each head is rotated, in pairs of neighbours, and the two
halves of SwiGLU are stored as one tensor.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from reprise.engines.models.families.base import FamilyConfig, Json
from reprise.engines.models.weight_map import Weight

# The norm after each of Megatron's blocks.
_POST_NORMS = {"self_attention": "post_self_attn_layernorm", "mlp": "post_mlp_layernorm"}


class Glm4(FamilyConfig):
    defaults: ClassVar[Json] = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
    }
    partial_rotary = True

    @classmethod
    def read(cls, config: Json) -> dict[str, Any]:
        return super().read(config) | {"qkv_bias": bool(config["attention_bias"])}

    def megatron_settings(self) -> dict[str, Any]:
        return {"softmax_scale": self.head_dim**-0.5}  # YaRN's factor is for the rotated part alone: see `_pair_halves`

    def adapt_layer(self, layer: Any, new_norm: Callable[[], Any]) -> None:
        for block, name in _POST_NORMS.items():
            layer.add_module(name, norm := new_norm())
            # A block returns its output and a bias, of which this family has none.
            getattr(layer, block).register_forward_hook(lambda _, __, result, norm=norm: (norm(result[0]), None))
        # These two do nothing here. They are where queries and keys pass last before they are rotated.
        for before_rotation in (layer.self_attention.q_layernorm, layer.self_attention.k_layernorm):
            before_rotation.register_forward_hook(lambda _, __, heads: self._pair_halves(heads))

    def layer_weights(self) -> list[Weight]:
        norms = [Weight(f"{name}.weight", {f"{name}.weight": (self.hidden,)}) for name in _POST_NORMS.values()]
        return [*super().layer_weights(), *norms]

    def mlp_weights(self) -> list[Weight]:
        gate_and_up, down = super().mlp_weights()
        return [Weight(gate_and_up.name, {"gate_up_proj.weight": gate_and_up.shape}, axis=0), down]

    def _pair_halves(self, heads: Any) -> Any:
        """Puts the even rotated dimensions before the odd ones, which is how Megatron pairs them.

        Queries and keys get the same order, so their products stay.
        """
        rotated = 2 * len(self.rope.frequency_scales)
        result = heads.clone()
        halves = heads[..., :rotated].unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        result[..., :rotated] = halves * self.rope.attention_factor
        return result
