"""Ascend chips, from the table of `npu-smi info`. A chip is a device, and a 910C card has two."""

import os
import re

from reprise.engines.accelerators.devices import Device
from reprise.engines.accelerators.vendor_tools import (
    DegradedDevice,
    VisibilityError,
    find_tool,
    run_tool,
    visible_devices,
)

VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"
_NUMBERING = "The runtime counts chips from 0 in the order of `npu-smi info`, whatever ids that shows."
# No tool prints "910C". A `910B` with no digit after it is of the first generation.
_MODELS = {"910b": re.compile(r"(Ascend)?910B\d.*"), "910c": re.compile(r"Ascend910|(Ascend)?910(C|_93\d*)")}
_FIRST_ROW = re.compile(r"\d+\s+(?P<name>\S+)\s+(?P<health>[A-Za-z]+)\s")
_USED_OF_TOTAL = re.compile(r"(\d+)\s*/\s*(\d+)")


def detect() -> list[Device]:
    output = run_tool(find_tool("npu-smi", "Ascend NPU"), "info")
    if output.exit_code or not (chips := _read_chips(output.text)):
        raise output.unusable()
    chosen = visible_devices(chips, VARIABLE, {chip.id: chip for chip in chips}.get, _NUMBERING)
    ids = [chip.id for chip in chosen]
    if ids != (ascending := sorted(ids, key=int)):
        raise VisibilityError(
            f"{VARIABLE}={os.environ[VARIABLE]} is not in ascending order, "
            f"which the runtime refuses. Write {','.join(ascending)}."
        )
    return chosen


def _read_chips(table: str) -> list[Device]:
    """Returns no chips if a part of the table is missing, since the ids after the gap would be wrong."""
    above_processes = re.split(r"Process id", table, flags=re.IGNORECASE)[0]
    rows = [line.replace("|", " ").lstrip() for line in above_processes.splitlines() if re.match(r"\s*\|\s*\d", line)]
    if len(rows) % 2:
        return []
    chips: list[Device] = []
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        if not (described := _FIRST_ROW.match(first)):
            return []
        chips.append(_chip(str(len(chips)), described["name"], described["health"], second))
    return chips


def _chip(number: str, name: str, health: str, usage: str) -> Device:
    # A chip with HBM lists it last, and a chip without lists its DDR alone.
    used, total = map(int, (_USED_OF_TOTAL.findall(usage) or [(0, 0)])[-1])
    return (DegradedDevice if health.lower() == "warning" else Device)(
        id=number,
        name=name,
        memory_gib=total / 1024 if total else None,
        free_gib=(total - used) / 1024 if total else None,
        problem=None if health.lower() == "ok" else f"npu-smi gives its health as {health}",
        model=next((model for model, pattern in _MODELS.items() if pattern.fullmatch(name)), None),
    )
