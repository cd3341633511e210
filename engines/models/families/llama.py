"""Llama 2 and 3, and models of the same architecture, such as SmolLM2."""

from typing import Any

from reprise.engines.models.families.base import FamilyConfig, Json


class Llama(FamilyConfig):
    @classmethod
    def read(cls, config: Json) -> dict[str, Any]:
        has_bias = bool(config.get("attention_bias"))
        return super().read(config) | {"qkv_bias": has_bias, "output_bias": has_bias}
