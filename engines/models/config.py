"""Reads a model's Hugging Face config.json. What only one family has is read in that family's file. Needs no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import read_json
from reprise.artifacts.files.tensor_files import StoredTensor, stored_tensors
from reprise.engines.models.architecture import Experts, LinearAttention, ModelConfig, VisionTower
from reprise.engines.models.families import FAMILIES
from reprise.engines.models.families.base import FamilyConfig, Json, positive
from reprise.engines.models.rope import SCALINGS, Rope
from reprise.engines.models.weight_map import first_mismatch

# The names that different architectures give one size.
LAYERS = ("num_hidden_layers", "n_layer", "num_layers")
HIDDEN = ("hidden_size", "n_embd", "d_model")
HEADS = ("num_attention_heads", "n_head")
INTERMEDIATE = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")

_ATTENTION = ("num_key_value_heads", "head_dim")
_LINEAR = (
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)
# Architectures without a family, which FSDP can pack and whose parameters can be counted. Counting needs these keys,
# because each architecture has a default of its own for them.
_KNOWN_WITHOUT_A_FAMILY = {
    "mixtral": ("num_key_value_heads", "intermediate_size", "num_local_experts"),
    "qwen3_vl": (*_ATTENTION, "intermediate_size"),
    "qwen3_vl_moe": (*_ATTENTION, "moe_intermediate_size"),
    "qwen3_5": (*_ATTENTION, "layer_types", *_LINEAR, "intermediate_size"),
    "qwen3_5_moe": (*_ATTENTION, "layer_types", *_LINEAR, "moe_intermediate_size", "shared_expert_intermediate_size"),
}
_TOWER = ("depth", "hidden_size", "intermediate_size", "out_hidden_size", "num_position_embeddings")
_PATCHES = ("patch_size", "in_channels", "temporal_patch_size", "spatial_merge_size")
_SAY_NOTHING_OF_THE_MODEL = {"dtype", "torch_dtype", "transformers_version", "use_cache", "_name_or_path"}


def read_model_config(model: Path) -> ModelConfig:
    """Reads any causal model. One of a registered family comes back as that family's FamilyConfig."""
    config = read_json(path := model / "config.json")
    if str(config.get("model_type")) in FAMILIES:
        return read_family_config(model)
    if config.get("quantization_config"):
        raise InputError(f"{path}: quantisation is not supported. Use a model without it.")
    if config.get("is_encoder_decoder"):
        raise InputError(f"{path}: `{config.get('model_type')}` has an encoder. Use a causal language model.")
    with _explaining(path):
        return parse_model_config(config)


def read_family_config(model: Path) -> FamilyConfig:
    """Refuses a model of no registered family, and one with a feature that an engine would get wrong in silence."""
    config = read_json(path := model / "config.json")
    if not (family := FAMILIES.get(str(config.get("model_type")))):
        raise InputError(
            f"{path}: the architecture `{config.get('model_type')}` is not supported on Megatron. "
            f"Set train.backend=fsdp, or use a model of one of these: {', '.join(FAMILIES)}."
        )
    config = {**family.defaults, **config}
    with _explaining(path):
        if unsupported := _unsupported_features(config, family):
            raise InputError(f"{path}: {' and '.join(unsupported)} is not supported. Use a model without it.")
        sizes = _dimensions(config)
        shared: dict[str, Any] = sizes | {
            "tied": bool(config.get("tie_word_embeddings")),
            "norm_epsilon": float(config["rms_norm_eps"]),
            "rope": Rope.of(rope_parameters(config), sizes["head_dim"], sizes["max_positions"]),
        }
        return family(**shared | family.read(config))


def require_tensors(model: Path) -> dict[str, StoredTensor]:
    """Reads the headers of the weights' files, and checks them against the weight map, if the model has one."""
    config, stored = read_model_config(model), stored_tensors(model)
    if isinstance(config, FamilyConfig) and (problem := first_mismatch(stored, config.weight_map())):
        raise InputError(f"{model}: {problem}. Check that config.json and the weights belong together.")
    return stored


def parse_model_config(whole: Json) -> ModelConfig:
    """What can be told from a config without knowing its family."""
    config, kind = whole.get("text_config") or whole, str(whole.get("model_type"))
    sizes, experts, linear = _dimensions(config), None, None
    if count := _optional(config, *EXPERTS):
        experts = Experts(count, positive(config, "num_experts_per_tok"), config.get("norm_topk_prob", True))
    if layers := list(config.get("layer_types") or ()).count("linear_attention"):
        linear = LinearAttention(layers, *(_optional(config, name) for name in _LINEAR))
    uncountable, is_qwen = _uncountable(whole, config, experts), kind.startswith("qwen")
    has_bias = is_qwen and bool(config.get("attention_bias"))
    return ModelConfig(
        **sizes,
        intermediate=_optional(config, *INTERMEDIATE) or 4 * sizes["hidden"],
        tied=bool(whole.get("tie_word_embeddings")),
        qkv_bias=has_bias,
        output_bias=has_bias,
        qk_norm=is_qwen,
        gated_attention=str(config.get("model_type")).startswith("qwen3_5"),
        experts=experts,
        shared_intermediate=_optional(config, "shared_expert_intermediate_size"),
        linear=linear,
        tower=_tower(whole["vision_config"], kind) if _tower_keys(kind) and not uncountable else None,
        unpackable=_unpackable(config),
        uncountable=uncountable,
        settings=json.dumps({key: config[key] for key in sorted(config.keys() - _SAY_NOTHING_OF_THE_MODEL)}),
    )


def rope_parameters(config: Json) -> dict[str, Any]:
    """The rotary settings as transformers 5 keeps them. Older configs spread them over several keys."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    beside = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    given = {name: value for source in (beside, nested) for name, value in source.items() if value is not None}
    return {"rope_type": given.pop("type", "default"), **given}


def _dimensions(config: Json) -> dict[str, Any]:
    hidden, heads = positive(config, *HIDDEN), positive(config, *HEADS)
    return {
        "layers": positive(config, *LAYERS),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": _optional(config, "num_key_value_heads") or heads,
        "head_dim": _optional(config, "head_dim") or hidden // heads,
        "vocabulary": positive(config, "vocab_size"),
        "max_positions": positive(config, *_POSITIONS),
    }


def _optional(config: Json, *names: str) -> int:
    """0 if the config has none of these keys."""
    return positive(config, *names) if any(map(config.get, names)) else 0


def _unsupported_features(config: Json, family: type[FamilyConfig]) -> list[str]:
    features = {
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        "mlp_bias": config.get("mlp_bias"),
        **family.unsupported(config),
        "quantisation": config.get("quantization_config"),
    }
    found, rope = [name for name, present in features.items() if present], rope_parameters(config)
    if (kind := rope["rope_type"]) not in SCALINGS:
        return [*found, f"rope scaling of the kind {kind} (only {', '.join(list(SCALINGS)[1:])})"]
    known = {"rope_type", "rope_theta", *SCALINGS[kind]}
    if family.partial_rotary or rope.get("partial_rotary_factor") == 1:
        known.add("partial_rotary_factor")
    return found + [f"the rope option {name}" for name in rope if name not in known]


def _unpackable(config: Json) -> str | None:
    """Packing needs tokens to meet only in layers that FSDP replaces, and logits that are a plain product."""
    kind = str(config.get("model_type"))
    if kind in FAMILIES:  # the language model within another model
        config = {**FAMILIES[kind].defaults, **config}
    elif kind.removesuffix("_text") not in _KNOWN_WITHOUT_A_FAMILY:
        return f"it is not known whether `{kind}` keeps packed sequences apart"
    if config.get("sliding_window"):
        return "the model has sliding-window attention"
    if rope_parameters(config)["rope_type"] in ("dynamic", "longrope"):
        return "the model's positions are scaled by the longest sequence of a pass"
    return None


def _uncountable(whole: Json, text: Json, experts: Experts | None) -> str | None:
    kind, tower = str(whole.get("model_type")), whole.get("vision_config") or {}
    if (keys := _KNOWN_WITHOUT_A_FAMILY.get(kind.removesuffix("_text"))) is None:
        return (
            f"the tensors of `{kind}` are not known, only those of {', '.join([*FAMILIES, *_KNOWN_WITHOUT_A_FAMILY])}"
        )
    missing = [key for key in keys if text.get(key) is None] + ["num_experts"] * ("moe" in kind and not experts)
    missing += [key for key in _tower_keys(kind) if tower.get(key) is None]
    if missing:
        return f"the model's config has no `{missing[0]}`"
    if experts and (text.get("mlp_only_layers") or text.get("decoder_sparse_step", 1) != 1):
        return "the model mixes dense layers and layers of experts"
    return None


def _tower_keys(kind: str) -> tuple[str, ...]:
    if not kind.startswith("qwen") or kind.endswith("_text"):
        return ()
    return (*_TOWER, *_PATCHES, *["deepstack_visual_indexes"] * kind.startswith("qwen3_vl"))


def _tower(config: Json, kind: str) -> VisionTower:
    depth, hidden, intermediate, output, positions = (positive(config, key) for key in _TOWER)
    patch, channels, frames, merge = (positive(config, key) for key in _PATCHES)
    deepstack = len(config["deepstack_visual_indexes"]) if kind.startswith("qwen3_vl") else 0
    return VisionTower(
        depth, hidden, intermediate, output, positions, channels * frames * patch**2, merge**2, deepstack
    )


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as missing:
        raise InputError(f"{path} has no {missing}. Add it: a guess would train another model.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} has a value that makes no sense ({error}). Fix it.") from None
