"""Qwen2 and Qwen2.5: queries, keys and values always have a bias, and attention's output never has one."""

from typing import Any

from reprise.engines.models.families.base import FamilyConfig, Json


class Qwen2(FamilyConfig):
    @classmethod
    def unsupported(cls, config: Json) -> dict[str, object]:
        return {"sliding-window attention": config.get("use_sliding_window")}

    @classmethod
    def read(cls, config: Json) -> dict[str, Any]:
        return super().read(config) | {"qkv_bias": True}
