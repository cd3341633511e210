"""Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling. Needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The options of each kind. With others, or another kind, SGLang and transformers would compute different models.
SCALINGS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "beta_fast", "beta_slow", "original_max_position_embeddings"},
}


@dataclass(frozen=True)
class Rope:
    base: float
    frequency_scales: tuple[float, ...]
    """What each frequency, from the highest down, is multiplied by. There is one for each pair of dimensions."""
    attention_factor: float = 1.0
    """What the rotated dimensions of queries and keys are multiplied by."""

    @classmethod
    def of(cls, parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> "Rope":
        """`parameters` has the names of transformers' `rope_parameters`."""
        kind, base = parameters["rope_type"], parameters["rope_theta"]
        rotary_dim = int(head_dim * parameters.get("partial_rotary_factor", 1))
        pairs = range(rotary_dim // 2)
        if kind == "default":
            return cls(base, (1.0,) * len(pairs))
        factor = parameters["factor"]

        def scales(unscaled_shares: list[float]) -> tuple[float, ...]:
            return tuple(share + (1 - share) / factor for share in (min(1, max(0, each)) for each in unscaled_shares))

        if kind == "linear":
            return cls(base, scales([0] * len(pairs)))
        trained = parameters.get("original_max_position_embeddings") or max_positions
        if kind == "llama3":
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            turns = [trained * base ** (-pair / len(pairs)) / math.tau for pair in pairs]
            return cls(base, scales([(each - low) / (high - low) for each in turns]))

        def pair_that_makes(turns: float) -> float:
            return len(pairs) * math.log(trained / (turns * math.tau), base)

        # YaRN (Peng et al., 2023)
        first = max(0, math.floor(pair_that_makes(parameters.get("beta_fast") or 32)))
        last = min(rotary_dim - 1, math.ceil(pair_that_makes(parameters.get("beta_slow") or 1)))
        unscaled_shares = [1 - (pair - first) / (last - first or 1e-3) for pair in pairs]
        return cls(base, scales(unscaled_shares), 1 + 0.1 * math.log(max(1, factor)))
