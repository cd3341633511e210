"""Mistral, with Mistral NeMo and Mistral Small: Llama without biases, and in early models with a sliding window."""

from typing import Any, ClassVar

from reprise.engines.models.families.base import FamilyConfig, Json, positive


class Mistral(FamilyConfig):
    defaults: ClassVar[Json] = {"num_key_value_heads": 8, "sliding_window": 4096}

    @classmethod
    def unsupported(cls, config: Json) -> dict[str, object]:
        return {"attention_bias": config.get("attention_bias")}  # SGLang would add biases, and transformers would not

    @classmethod
    def read(cls, config: Json) -> dict[str, Any]:
        """SGLang and packed rows ignore the window. That is exact up to its length, so the context ends there."""
        if config["sliding_window"] is None:
            return super().read(config)
        window = positive(config, "sliding_window")
        context = min(window, positive(config, "max_position_embeddings"))
        return super().read(config) | {"sliding_window": window, "max_positions": context}
