"""Accelerators: the only place that names a type of device."""

from importlib.metadata import entry_points

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.cpu.accelerator import Cpu

ENTRY_POINT_GROUP = "reprise.accelerators"


def host_accelerator() -> Accelerator:
    """For work that needs no device."""
    return Cpu()


def find_accelerator(name: str) -> Accelerator:
    if name == Cpu.name:
        return Cpu()
    added = entry_points(group=ENTRY_POINT_GROUP)
    if name not in added.names:
        known = ", ".join([Cpu.name, *sorted(added.names)])
        raise InputError(f"`pool.accelerator` is `{name}`, which is not available. Use one of: {known}.")
    return added[name].load()()
