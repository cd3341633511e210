"""A model's architecture and dimensions, read from its Hugging Face config. Needs no torch."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import read_json

# JOINED: Rotary position settings, read from a Hugging Face config. Needs no torch.
# The options of each kind. With others, or another kind, SGLang and transformers would compute different models.
_OPTIONS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "beta_fast", "beta_slow", "original_max_position_embeddings"},
}


@dataclass(frozen=True)
class Rope:
    base: float
    stretches: tuple[float, ...]
    """What each frequency, from the highest down, is multiplied by."""
    attention_factor: float = 1.0
    """What queries and keys are multiplied by."""

    @classmethod
    def read(cls, config: dict[str, Any], head_dim: int) -> "Rope":
        kind, options = _kind_and_options(config)
        base = options.get("rope_theta") or config["rope_theta"]
        pairs = range(head_dim // 2)
        if kind == "default":
            return cls(base, (1.0,) * len(pairs))
        factor = options["factor"]

        def stretches(kept: list[float]) -> tuple[float, ...]:
            return tuple(share + (1 - share) / factor for share in (min(1, max(0, each)) for each in kept))

        if kind == "linear":
            return cls(base, stretches([0] * len(pairs)))
        trained = options.get("original_max_position_embeddings") or config["max_position_embeddings"]
        if kind == "llama3":
            low, high = options["low_freq_factor"], options["high_freq_factor"]
            turns = [trained * base ** (-pair / len(pairs)) / math.tau for pair in pairs]
            return cls(base, stretches([(each - low) / (high - low) for each in turns]))

        def pair_that_makes(turns: float) -> float:
            return len(pairs) * math.log(trained / (turns * math.tau), base)

        # YaRN (Peng et al., 2023)
        first = max(0, math.floor(pair_that_makes(options.get("beta_fast") or 32)))
        last = min(head_dim - 1, math.ceil(pair_that_makes(options.get("beta_slow") or 1)))
        kept = [1 - (pair - first) / (last - first or 1e-3) for pair in pairs]
        return cls(base, stretches(kept), 1 + 0.1 * math.log(max(1, factor)))


def unsupported_rope(config: dict[str, Any]) -> list[str]:
    kind, options = _kind_and_options(config)
    if kind not in _OPTIONS:
        return [f"rope scaling of the kind {kind} (only {', '.join(list(_OPTIONS)[1:])})"]
    options = {"partial_rotary_factor": config.get("partial_rotary_factor"), **options}
    if options["partial_rotary_factor"] == 1:
        del options["partial_rotary_factor"]
    known = _OPTIONS[kind] | {"rope_type", "type", "rope_theta"}
    return [f"the rope option {name}" for name, value in options.items() if name not in known and value is not None]


def _kind_and_options(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    options = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return options.get("rope_type") or options.get("type") or "default", options


# JOINED: What can be told of any causal model from its Hugging Face config. Needs no torch.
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
class ModelConfig:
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


def model_config_of(whole: dict[str, Any]) -> ModelConfig:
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
    return ModelConfig(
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


# JOINED: A model's dimensions, read from its Hugging Face config. Needs no torch.
@dataclass(frozen=True)
class Architecture:
    """How an architecture differs from Llama."""

    always_qkv_bias: bool = False
    """It then has no output bias, and `attention_bias` means nothing."""
    qk_norm: bool = False
    experts: bool = False
    default_head_dim: int | None = None


ARCHITECTURES = {
    "llama": Architecture(),
    "qwen2": Architecture(always_qkv_bias=True),
    "qwen3": Architecture(qk_norm=True, default_head_dim=128),
    "qwen3_moe": Architecture(qk_norm=True, experts=True),
}


@dataclass(frozen=True, kw_only=True)
class ModelShape(ModelConfig):
    """Of an architecture that has a weight map."""

    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    tied: bool
    norm_epsilon: float
    rope: Rope

    @classmethod
    def read(cls, model: Path) -> "ModelShape":
        path = model / "config.json"
        config = read_json(path)
        architecture = ARCHITECTURES.get(str(config.get("model_type")))
        if architecture is None:
            raise InputError(
                f"{path}: the architecture `{config.get('model_type')}` is not supported on Megatron. "
                f"Set train.backend=fsdp, or use a model of one of these: {', '.join(ARCHITECTURES)}."
            )
        with explaining(path):
            if unsupported := _unsupported_features(config, architecture):
                raise InputError(f"{path}: {' and '.join(unsupported)} is not supported. Use a model without it.")
            return cls._of(config, architecture)

    @classmethod
    def _of(cls, config: dict[str, Any], architecture: Architecture) -> "ModelShape":
        count = partial(positive, config)
        heads, hidden = count("num_attention_heads"), count("hidden_size")
        head_dim = count("head_dim") if config.get("head_dim") else architecture.default_head_dim or hidden // heads
        output_bias = bool(config.get("attention_bias")) and not architecture.always_qkv_bias
        rope, experts = Rope.read(config, head_dim), None
        if architecture.experts:
            # transformers 5 saves the count under a new name. Its default for the last differs from SGLang's.
            experts = Experts(
                count("num_experts", "num_local_experts"), count("num_experts_per_tok"), config["norm_topk_prob"]
            )
        return cls(
            layers=count("num_hidden_layers"),
            hidden=hidden,
            intermediate=count("moe_intermediate_size" if experts else "intermediate_size"),
            experts=experts,
            heads=heads,
            kv_heads=count("num_key_value_heads", "num_attention_heads"),
            head_dim=head_dim,
            qkv_bias=output_bias or architecture.always_qkv_bias,
            output_bias=output_bias,
            qk_norm=architecture.qk_norm,
            vocabulary=count("vocab_size"),
            tied=config.get("tie_word_embeddings", False),
            norm_epsilon=float(config["rms_norm_eps"]),
            rope=rope,
            max_positions=count("max_position_embeddings"),
        )


def read_model_config(model: Path) -> ModelConfig:
    """A ModelShape wherever the architecture has one, since that also refuses what the generator would get wrong."""
    config = read_json(path := model / "config.json")
    if str(config.get("model_type")) in ARCHITECTURES:
        return ModelShape.read(model)
    if config.get("quantization_config"):
        raise InputError(f"{path}: quantisation is not supported. Use a model without it.")
    if config.get("is_encoder_decoder"):
        raise InputError(f"{path}: `{config.get('model_type')}` has an encoder. Use a causal language model.")
    with explaining(path):
        return model_config_of(config)


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as missing:
        raise InputError(f"{path} has no {missing}. Add it: a guess would train another model.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} has a value that makes no sense ({error}). Mend it.") from None


def _unsupported_features(config: dict[str, Any], architecture: Architecture) -> list[str]:
    """What the trainer or the generator would ignore in silence."""
    some_dense = config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1
    features = {
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        "sliding-window attention": config.get("use_sliding_window"),
        "mlp_bias": config.get("mlp_bias"),
        "a mix of dense layers and layers of experts": architecture.experts and some_dense,
        "tying the embedding of a model with experts": architecture.experts and config.get("tie_word_embeddings"),
        "`norm_topk_prob` with one expert": config.get("norm_topk_prob") and config.get("num_experts_per_tok") == 1,
        "quantisation": config.get("quantization_config"),
    }
    return [name for name, present in features.items() if present] + unsupported_rope(config)
