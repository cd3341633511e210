"""Accelerators: the only package that names a type of device. base.py has the interface.

A built-in accelerator is a subclass of `Accelerator` that is listed in `_BUILT_IN`. Another package adds one with an
entry point in the group `reprise.accelerators`.
"""

from importlib.metadata import entry_points
from inspect import get_annotations

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.cpu.accelerator import Cpu
from reprise.engines.accelerators.cuda import Cuda
from reprise.engines.accelerators.npu.accelerator import Npu

ENTRY_POINT_GROUP = "reprise.accelerators"
_BUILT_IN: dict[str, type[Accelerator]] = {each.name: each for each in (Cpu, Cuda, Npu)}


def host_accelerator() -> Accelerator:
    """The CPU, for work that needs no device."""
    return Cpu()


def accelerator_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def find_accelerator(name: str) -> Accelerator:
    """The built-in or plug-in accelerator that `pool.accelerator` names."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    added = entry_points(group=ENTRY_POINT_GROUP)
    if name not in added.names:
        known = ", ".join(accelerator_names())
        raise InputError(f"`pool.accelerator` is `{name}`, which is not available. Use one of: {known}.")
    plugin = added[name].load()
    missing = sorted(getattr(plugin, "__abstractmethods__", ()))
    if not missing:
        accelerator = plugin()
        missing = [attribute for attribute in get_annotations(Accelerator) if not hasattr(accelerator, attribute)]
    if missing:
        raise InputError(f"The accelerator `{name}` is incomplete. Give {added[name].value} its {', '.join(missing)}.")
    return accelerator


def worker_environment(accelerator: Accelerator, busy_processes: int, shares_cores: bool) -> dict[str, str]:
    """The environment variables of a rank or a generator."""
    return accelerator.environment(busy_processes) | (accelerator.sharing_environment() if shares_cores else {})
