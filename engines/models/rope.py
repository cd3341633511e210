"""Rotary position settings, read from a Hugging Face config. Needs no torch."""

import math
from dataclasses import dataclass
from typing import Any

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
