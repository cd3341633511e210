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


class _ThrowawayGenerator(torch.Generator):
    """A throwaway generator that accepts being rewound, which torch's does not on a CPU."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "_ThrowawayGenerator":
        return self


def fix_seeded_chunked_prefill(runner: Any) -> None:
    """Makes seeded sampling work with chunked prefill.

    vLLM samples after each chunk of a prompt, discards the token, and rewinds the request's random generator. That
    raises on a CPU, so a request uses a throwaway generator until its last chunk.
    """
    sample_tokens, throwaway = runner.sample_tokens, _ThrowawayGenerator()

    def with_throwaway_generators(*arguments: Any, **options: Any) -> Any:
        generators = runner.input_batch.generators
        aside = {row: each for row, each in generators.items() if runner.discard_request_mask.np[row]}
        generators.update(dict.fromkeys(aside, throwaway))
        try:
            return sample_tokens(*arguments, **options)
        finally:
            generators.update(aside)

    runner.sample_tokens = with_throwaway_generators


def reset_moe_kernels(model: Any) -> None:
    """Has vLLM rebuild its MoE kernels, which packs the new weights. The old kernels would read them as packed."""
    for method in (getattr(layer, "quant_method", None) for layer in model.modules()):
        if method is not None and hasattr(method, "moe_kernel"):
            method.moe_kernel = None
