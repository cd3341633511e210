"""A model's config with tiny sizes that the layouts of all phases divide. Every other setting stays."""

import math
from collections.abc import Sequence
from typing import Any

from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.outline import Outline, outline_of
from reprise.engines.rehearsal.layout import Layout

Config = dict[str, Any]
# vLLM's kernels for CPUs take no narrower head, and no narrower share of an expert.
_HEAD_DIM = 32
_HIDDEN, _EXPERTS = 64, 4


def tiny_config(whole: Config, layouts: Sequence[Layout]) -> Config:
    model, text = outline_of(whole), whole.get("text_config") or whole
    tiny = _with(text, _widths(model, text, layouts) | _depths(model, text, layouts) | _experts(model, layouts))
    hidden = outline_of(tiny).hidden
    if text is not whole:
        tiny = whole | {"text_config": tiny}
    if tower := whole.get("vision_config"):
        tiny["vision_config"] = _with(tower, _tower(tower, layouts) | {"out_hidden_size": hidden})
    return tiny


def _with(config: Config, sizes: Config) -> Config:
    """A key of `sizes` lists the names that architectures give one size. A null or absent one follows from others."""
    given = {name: size for names, size in sizes.items() for name in names.split()}
    return config | {name: size for name, size in given.items() if config.get(name) is not None}


def _of_ranks(layouts: Sequence[Layout]) -> list[Parallel]:
    return [each for layout in layouts for each in layout.of_ranks]


def _tower(tower: Config, layouts: Sequence[Layout]) -> Config:
    heads = math.lcm(2, *(each.replica for each in layouts))
    return {
        "depth num_hidden_layers": 2,
        "num_heads num_attention_heads": heads,
        "hidden_size": heads * _HEAD_DIM,
        "intermediate_size": 2 * heads * _HEAD_DIM,
        # Each of these layers of the tower feeds a layer of the language model.
        "deepstack_visual_indexes": [0] if tower.get("deepstack_visual_indexes") else [],
    }


def _widths(model: Outline, text: Config, layouts: Sequence[Layout]) -> Config:
    groups = max(2, math.lcm(*(each.replica for each in layouts), *(each.tensor for each in _of_ranks(layouts))))
    heads = math.lcm(
        groups * (2 if model.heads > model.kv_heads else 1),
        *(each.tensor * each.context for each in _of_ranks(layouts)),
    )
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    # A head keeps its size wherever the config gives it, since kernels and rotary sections are made for that.
    if text.get("head_dim"):
        hidden = math.lcm(_HIDDEN, heads)
    else:
        hidden = heads * (model.head_dim if any(isinstance(each, list) for each in rope.values()) else _HEAD_DIM)
    # No matrix of an expert is square: transformers tells by the shape whether a stored one is transposed.
    units, linear = math.lcm(3 * hidden, groups * _HEAD_DIM), model.linear
    return {
        "hidden_size n_embd d_model": hidden,
        "num_attention_heads n_head": heads,
        "num_key_value_heads": heads if model.kv_heads == model.heads else groups if model.kv_heads > 1 else 1,
        "intermediate_size n_inner ffn_dim moe_intermediate_size shared_expert_intermediate_size": units,
        "linear_num_key_heads": groups,
        "linear_num_value_heads": groups
        * (linear.value_heads // linear.key_heads if linear and linear.key_heads else 1),
    }


def _depths(model: Outline, text: Config, layouts: Sequence[Layout]) -> Config:
    """Enough layers for one of each kind, and as many for every stage of a pipeline."""
    kinds = list(text.get("layer_types") or ())
    period = text.get("full_attention_interval") or text.get("sliding_window_pattern")
    fewest = max(2, period if isinstance(period, int) else 0, *(kinds.index(kind) + 1 for kind in set(kinds)))
    stages = math.lcm(*(each.pipeline for each in _of_ranks(layouts)))
    layers = fewest + -fewest % stages
    return {
        "num_hidden_layers n_layer num_layers": layers,
        "layer_types": (kinds * layers)[:layers],
        "max_window_layers": layers * (text.get("max_window_layers") or 0) // model.layers,
        "mlp_only_layers": [0] if text.get("mlp_only_layers") else [],
        "first_k_dense_replace": min(1, text.get("first_k_dense_replace") or 0),
    }


def _experts(model: Outline, layouts: Sequence[Layout]) -> Config:
    if not model.experts:
        return {}
    ranks = math.lcm(*(each.trainer.expert for each in layouts), *(each.replica for each in layouts))
    return {
        "num_experts num_local_experts n_routed_experts": math.lcm(_EXPERTS, 2 * ranks),
        "num_experts_per_tok": min(2, model.experts.per_token),
        "n_group topk_group": 1,
    }
