"""A model's dimensions, read from its Hugging Face config. Needs no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import read_json
from reprise.engines.models.outline import Experts, Outline, outline_of, positive
from reprise.engines.models.rope import Rope, unsupported_rope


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
class ModelShape(Outline):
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


def read_outline(model: Path) -> Outline:
    """A ModelShape wherever the architecture has one, since that also refuses what the generator would get wrong."""
    config = read_json(path := model / "config.json")
    if str(config.get("model_type")) in ARCHITECTURES:
        return ModelShape.read(model)
    if config.get("quantization_config"):
        raise InputError(f"{path}: quantisation is not supported. Use a model without it.")
    if config.get("is_encoder_decoder"):
        raise InputError(f"{path}: `{config.get('model_type')}` has an encoder. Use a causal language model.")
    with explaining(path):
        return outline_of(config)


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
