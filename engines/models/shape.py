"""A model's dimensions, read from its Hugging Face config. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import read_json
from reprise.artifacts.recipe.schema import Parallel


@dataclass(frozen=True)
class Architecture:
    """How an architecture differs from Llama."""

    qkv_bias: bool = False
    qk_norm: bool = False
    default_head_dim: int | None = None


ARCHITECTURES = {
    "llama": Architecture(),
    "qwen2": Architecture(qkv_bias=True),
    "qwen3": Architecture(qk_norm=True, default_head_dim=128),
}


@dataclass(frozen=True)
class ModelShape:
    architecture: Architecture
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    norm_epsilon: float
    rope_base: float
    max_positions: int

    @classmethod
    def read(cls, model: Path) -> "ModelShape":
        path = model / "config.json"
        config = read_json(path)
        architecture = ARCHITECTURES.get(str(config.get("model_type")))
        if architecture is None:
            raise InputError(
                f"{path}: the architecture `{config.get('model_type')}` is not supported. "
                f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
            )
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if unsupported := _unsupported_features(config, rope):
            raise InputError(f"{path}: {' and '.join(unsupported)} is not supported. Use a model without it.")
        try:
            heads = config["num_attention_heads"]
            return cls(
                architecture=architecture,
                layers=config["num_hidden_layers"],
                hidden=config["hidden_size"],
                intermediate=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=config.get("head_dim") or architecture.default_head_dim or config["hidden_size"] // heads,
                vocabulary=config["vocab_size"],
                tied=config.get("tie_word_embeddings", False),
                norm_epsilon=config["rms_norm_eps"],
                rope_base=rope.get("rope_theta") or config["rope_theta"],
                max_positions=config["max_position_embeddings"],
            )
        except KeyError as missing:
            raise InputError(f"{path} has no {missing}. Add it: a guess would train another model.") from None

    def require_layout(self, layout: Parallel) -> None:
        """Refuses a layout that this model cannot be divided into."""
        divided = {
            "tensor": {"key-value heads": self.kv_heads, "feed-forward units": self.intermediate},
            "pipeline": {"layers": self.layers},
        }
        for key, sizes in divided.items():
            degree = getattr(layout, key)
            valid = [n for n in range(1, min(sizes.values()) + 1) if all(size % n == 0 for size in sizes.values())]
            if degree not in valid:
                listed = " and ".join(f"{size} {name}" for name, size in sizes.items())
                nearest = min(valid, key=lambda n: abs(n - degree))
                raise InputError(
                    f"`train.parallel.{key}` is {degree}, which does not divide the model's {listed}. "
                    f"The nearest that does is {nearest}."
                )
        for key in ("context", "expert"):
            if getattr(layout, key) != 1:
                raise InputError(f"`train.parallel.{key}` above 1 is not supported. Set it to 1.")


def _unsupported_features(config: dict[str, Any], rope: dict[str, Any]) -> list[str]:
    """What would be ignored in silence if the model were trained all the same."""
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    features = {
        f"rope scaling ({rope_type})": rope_type != "default",
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        "sliding-window attention": config.get("use_sliding_window"),
        "attention_bias": config.get("attention_bias"),
        "mlp_bias": config.get("mlp_bias"),
        "quantisation": config.get("quantization_config"),
    }
    return [name for name, present in features.items() if present]
