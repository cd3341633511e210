"""What vLLM needs on a CPU, beyond its own support for one."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm import ModelRegistry


def prepare_model(arguments: Any, config: Mapping[str, Any]) -> None:
    architectures = config.get("architectures") or []
    if config.get("model_type") == "qwen3_vl":  # 0.29 asks the language model for its class, which has none
        arguments.hf_overrides = {"text_config": {"architectures": architectures}}
    # It would import the class in a new process, which takes seconds.
    for name in set(architectures) & set(ModelRegistry.models):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


class _SpareNoise(torch.Generator):
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "_SpareNoise":
        return self


def spare_seeds_of_unread_prompts(runner: Any) -> None:
    """vLLM samples after each piece of a prompt, and then winds the request's noise back, which raises on a CPU."""
    sample_tokens, spare = runner.sample_tokens, _SpareNoise()

    def with_spare_noise(*arguments: Any, **options: Any) -> Any:
        generators = runner.input_batch.generators
        aside = {row: each for row, each in generators.items() if runner.discard_request_mask.np[row]}
        generators.update(dict.fromkeys(aside, spare))
        try:
            return sample_tokens(*arguments, **options)
        finally:
            generators.update(aside)

    runner.sample_tokens = with_spare_noise


def drop_kernels_of_experts(model: Any) -> None:
    """vLLM packs the experts only as it builds their kernel, and would read new ones as if they were packed."""
    for method in (getattr(layer, "quant_method", None) for layer in model.modules()):
        if method is not None and hasattr(method, "moe_kernel"):
            method.moe_kernel = None
