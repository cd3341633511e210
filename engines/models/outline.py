"""What can be told of any causal model from its Hugging Face config. Needs no torch."""

import json
from dataclasses import dataclass
from typing import Any

# In these, tokens meet only in layers that the FSDP trainer keeps apart, and logits are a plain product.
_PACKABLE = {
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "mistral",
    "mixtral",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
    "qwen3_5_text",
    "qwen3_5_moe_text",
}
_SAY_NOTHING_OF_THE_MODEL = {"dtype", "torch_dtype", "transformers_version", "use_cache", "_name_or_path"}


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    renormalised: bool


@dataclass(frozen=True)
class LinearAttention:
    """Layers that carry a state from token to token, in place of attention."""

    layers: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class Outline:
    layers: int
    hidden: int
    intermediate: int
    """Of each expert, if there are experts."""
    experts: Experts | None
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int
    shared_intermediate: int = 0
    """Of the expert that every token passes."""
    gated_attention: bool = False
    linear: LinearAttention | None = None
    unpackable: str | None = None
    """Why a pass can have only one answer."""
    settings: str = ""
    """Of an architecture whose config is not understood key by key, so that different models compare as different."""

    @property
    def unshareable(self) -> str | None:
        """Why the answers to a prompt cannot share a pass over it."""
        return self.unpackable or ("the model has linear attention, which carries a state" if self.linear else None)


def outline_of(whole: dict[str, Any]) -> Outline:
    config = whole.get("text_config") or whole

    def count(*names: str, default: int | None = None) -> int:
        return positive(config, *names) if default is None or any(map(config.get, names)) else default

    hidden, heads = count("hidden_size", "n_embd", "d_model"), count("num_attention_heads", "n_head")
    experts, linear = None, None
    if stacked := count("num_experts", "num_local_experts", "n_routed_experts", default=0):
        experts = Experts(stacked, count("num_experts_per_tok"), config.get("norm_topk_prob", True))
    if layers := list(config.get("layer_types") or ()).count("linear_attention"):
        names = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
        linear = LinearAttention(layers, *(count(f"linear_{name}", default=0) for name in names))
    return Outline(
        layers=count("num_hidden_layers", "n_layer", "num_layers"),
        hidden=hidden,
        intermediate=count("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden),
        experts=experts,
        heads=heads,
        kv_heads=count("num_key_value_heads", default=heads),
        head_dim=count("head_dim", default=hidden // heads),
        vocabulary=count("vocab_size"),
        max_positions=count("max_position_embeddings", "n_positions", "max_seq_len"),
        shared_intermediate=count("shared_expert_intermediate_size", default=0),
        gated_attention=str(config.get("model_type")).startswith("qwen3_5"),
        linear=linear,
        unpackable=_unpackable(config),
        settings=json.dumps({key: config[key] for key in sorted(config.keys() - _SAY_NOTHING_OF_THE_MODEL)}),
    )


def positive(config: dict[str, Any], *names: str) -> int:
    """Under the first of these names that the config has."""
    name = next((name for name in names if config.get(name) is not None), names[0])
    if not isinstance(config[name], int) or config[name] < 1:
        raise ValueError(f"{name} is {config[name]!r}")
    return config[name]


def _unpackable(config: dict[str, Any]) -> str | None:
    kind = config.get("model_type")
    if kind not in _PACKABLE:
        return f"it is not known whether `{kind}` keeps packed answers apart"
    if config.get("sliding_window", kind == "mistral"):
        return "the model has sliding-window attention"
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if scaling.get("rope_type", scaling.get("type")) in ("dynamic", "longrope"):
        return "the model's positions are scaled by the longest answer of a pass"
    return None
