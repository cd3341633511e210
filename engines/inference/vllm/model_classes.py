"""vLLM's own classes for models. It serves any other architecture with transformers' class."""

from reprise.engines.accelerators.base import Accelerator


def load_own_class(accelerator: Accelerator, architecture: str) -> bool:
    """For a process that has not imported vLLM. False if it has no such class."""
    accelerator.prepare_transformers()
    from vllm import ModelRegistry
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    # It only logs a plug-in that does not load.
    if current_platform.device_type != accelerator.torch_device:
        raise ImportError(f"vLLM has found no `{accelerator.name}`. Use an image with its build or plug-in for that.")
    load_general_plugins()
    entry = ModelRegistry.models.get(architecture)
    return bool(entry) and not entry.load_model_cls().__name__.startswith("Transformers")
