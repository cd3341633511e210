"""Makes Megatron-core, which is written for CUDA, run on a CPU.

Only Megatron's own modules see the changed `torch`. Wrapping torch's factories for the whole process
would make them ignore `torch.device("meta")`, and transformers would then load a wrong model in silence.
"""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import torch

_CPU = torch.device("cpu")
_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **options: Any) -> torch.Tensor:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = _CPU
        return factory(*args, **options)

    return create


def _do_nothing(*_: Any, **__: Any) -> None:
    return None


class _InOrder:
    """Serves as stream and as event. A CPU does its work in order, so there is never anything to wait for."""

    wait_stream = synchronize = _do_nothing

    def record_event(self) -> "_InOrder":
        return self


_ONLY_STREAM = _InOrder()
_MEGATRONS_TORCH = _Overlay(
    torch,
    cuda=_Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_do_nothing,
        empty_cache=_do_nothing,
        Stream=lambda: _ONLY_STREAM,
        current_stream=lambda: _ONLY_STREAM,
        stream=nullcontext,
        manual_seed=torch.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if vars(module).get("torch") is torch:
            vars(module)["torch"] = _MEGATRONS_TORCH


class _Finder(MetaPathFinder):
    """Also reaches the modules that Megatron imports late, inside functions."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


@functools.cache
def adapt_megatron() -> None:
    if "megatron.core" in sys.modules:
        raise RuntimeError("Megatron-core was imported before the CPU adaptor.")
    warnings.filterwarnings("ignore", message=".*(Apex|Transformer Engine|transformer_engine|absl)")
    sys.meta_path.insert(0, _Finder())
    _adapt_tensor_methods()
    _replace_functions()


def _replace_functions() -> None:
    # The stock setter waits for CUDA to start, so it would never run, and say nothing.
    _replace("tensor_parallel.random", "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state))
    _replace("tensor_parallel.random", "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state())
    _replace("transformer.moe.token_dispatcher", "maybe_move_tensor_to_cpu", _already_on_cpu)
    for name, collective in [
        ("dist_reduce_scatter_func", torch.distributed.reduce_scatter_tensor),
        ("dist_all_gather_func", torch.distributed.all_gather_into_tensor),
    ]:
        _replace("distributed.param_and_grad_buffer", name, _cheap_when_alone(collective))


def _already_on_cpu(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    """The stock function makes an array only of a tensor that it moves."""
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _cheap_when_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """With one rank and in place, these change nothing, yet gloo would copy the whole model twice for each."""

    def call(output: torch.Tensor, source: torch.Tensor, *, group: Any, **options: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == source.data_ptr():
            output, source = output[:1], source[:1]  # Megatron still wants a handle to wait for
        return collective(output, source, group=group, **options)

    return call


def _adapt_tensor_methods() -> None:
    """Methods cannot be overlaid by module, so `type` looks at its caller."""
    type_of = torch.Tensor.type

    def type_with_cuda_name(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        result = type_of(tensor, *args, **options)
        if isinstance(result, str) and sys._getframe(1).f_globals.get("torch") is _MEGATRONS_TORCH:
            return result.replace("torch.", "torch.cuda.")
        return result

    torch.Tensor.type = type_with_cuda_name
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor


def _replace(module_name: str, name: str, value: Any) -> None:
    module = importlib.import_module(f"megatron.core.{module_name}")
    if not hasattr(module, name):
        raise RuntimeError(f"This Megatron-core is not the pinned one: it has no {module_name}.{name}.")
    setattr(module, name, value)
