"""The dimensions and features of a causal language model. `config.py` reads them from config.json. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    """The feed-forward layers of a mixture of experts (MoE)."""

    count: int
    per_token: int
    renormalised: bool
    """Whether the router's weights for the chosen experts are scaled to add up to 1."""


@dataclass(frozen=True)
class LinearAttention:
    """Layers that carry a state from token to token, in place of attention."""

    layers: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    convolution: int
    """The kernel size of the convolution before each of them."""


@dataclass(frozen=True)
class VisionTower:
    depth: int
    hidden: int
    intermediate: int
    output: int
    positions: int
    patch_values: int
    """The numbers in one patch of an image."""
    patches_per_token: int
    deepstack_layers: int
    """How many of its layers also feed the language model, each through a merger of its own."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of any model. A model of a registered family has a subclass, which knows every weight."""

    layers: int
    hidden: int
    intermediate: int
    """The width of the feed-forward layer, or of each expert."""
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int
    """The model's context: the most tokens that a prompt and its response may have together."""
    tied: bool
    """Whether the output layer shares the embedding's weight."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    sliding_window: int | None = None
    """Set where attention has a window that packed rows do not apply. The trainer refuses a longer sequence."""
    experts: Experts | None = None
    shared_intermediate: int = 0
    """The width of the expert that every token passes."""
    linear: LinearAttention | None = None
    tower: VisionTower | None = None
    unpackable: str | None = None
    """Why sequence packing is off for this model, so that each sequence gets a pass of its own."""
    uncountable: str | None = None
    """Why its parameters cannot be counted from its config."""
    settings: str = ""
    """The whole config, if it is not understood key by key, so that different models compare as different."""

    @property
    def unshareable(self) -> str | None:
        """Why the responses to a prompt cannot share one pass over that prompt."""
        return self.unpackable or ("the model has linear attention, which carries a state" if self.linear else None)
