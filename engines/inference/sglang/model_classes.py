"""SGLang's own classes for models.

It passes over one that it cannot import, as when a kernel is missing, and serves with transformers' class instead.
"""

import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from reprise.engines.accelerators.base import Accelerator

_PACKAGE = "sglang.srt.models"


def load_own_class(accelerator: Accelerator, architecture: str) -> bool:
    """For a process that has not imported SGLang. False if it has no such class."""
    accelerator.prepare_sglang()
    import_module("sglang.srt.managers.scheduler")  # so that its modules load in their usual order
    return _import_own_class(architecture)


def refuse_silent_fallback() -> None:
    """From here on, a server fails with the import's error, unless `model-impl` asks for transformers."""
    from sglang.srt.model_loader import utils

    fall_back = utils.resolve_transformers_arch

    def checked(config: Any, architectures: Sequence[str]) -> Any:
        for architecture in architectures if config.model_impl != "transformers" else ():
            _import_own_class(architecture)
        return fall_back(config, architectures)

    utils.resolve_transformers_arch = checked


def _import_own_class(architecture: str) -> bool:
    definition = re.compile(rf"^class {re.escape(architecture)}\b", re.MULTILINE)
    files = (file for folder in import_module(_PACKAGE).__path__ for file in sorted(Path(folder).glob("*.py")))
    if not (file := next((each for each in files if definition.search(each.read_text("utf-8"))), None)):
        return False
    try:
        import_module(f"{_PACKAGE}.{file.stem}")
    except Exception as error:
        raise ImportError(
            f"SGLang cannot import its {architecture}, and would fall back to transformers': {error}. "
            "Use an image whose kernels suit this SGLang."
        ) from error
    return True
