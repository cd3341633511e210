"""Qwen3: each head's queries and keys pass through an RMSNorm."""

from typing import Any, ClassVar

from reprise.engines.models.families.base import FamilyConfig, Json


class Qwen3(FamilyConfig):
    defaults: ClassVar[Json] = {"head_dim": 128}

    @classmethod
    def unsupported(cls, config: Json) -> dict[str, object]:
        return {"sliding-window attention": config.get("use_sliding_window")}

    @classmethod
    def read(cls, config: Json) -> dict[str, Any]:
        has_bias = bool(config.get("attention_bias"))
        return super().read(config) | {"qkv_bias": has_bias, "output_bias": has_bias, "qk_norm": True}
