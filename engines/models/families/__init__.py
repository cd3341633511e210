"""The model families that Megatron trains, one file each. `base.py` says how to add one."""

from reprise.engines.models.families import glm4, llama, mistral, qwen2, qwen3, qwen3_moe
from reprise.engines.models.families.base import FamilyConfig

# By the `model_type` of config.json.
FAMILIES: dict[str, type[FamilyConfig]] = {
    "llama": llama.Llama,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
    "mistral": mistral.Mistral,
    "glm4": glm4.Glm4,
}
