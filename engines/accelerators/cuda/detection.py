"""NVIDIA GPUs and their MIG instances, from `nvidia-smi`."""

import csv
import re
from dataclasses import replace

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.devices import Device
from reprise.engines.accelerators.vendor_tools import ToolOutput, ask, find_tool, visible

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_NAMING = "Give indices, or UUIDs as `nvidia-smi -L` lists them."
_IDENTITY = ("index", "uuid", "name", "memory.total", "memory.used", "memory.free", "mig.mode.current")
# Each field, with the values that speak against a GPU.
_FAULTS = {
    "ecc.errors.uncorrected.volatile.total": r"[1-9]\d*",
    "retired_pages.pending": r"Yes|1",
    "remapped_rows.pending": r"Yes|1",
    "remapped_rows.failure": r"Yes|1",
    "gpu_recovery_action": r".*(Reset|Reboot|Drain).*",
    "compute_mode": r"Prohibited",
}
_UNREACHABLE = re.compile(r"requires reset|is lost|Unknown Error|ERR!", re.IGNORECASE)
_REFUSED_FIELD = re.compile(r'Field "([^"]+)" is not a valid field')
_MODELS = {"a100-80g": r"A100\b.*80 ?GB", "a100-40g": r"A100\b.*40 ?GB", "h100": "H100", "h200": "H200", "l40s": "L40S"}
_INSTANCE = re.compile(r"MIG +(?P<profile>\S*?(?P<size>\d+)gb\S*) +Device +\d+: \(UUID: (?P<uuid>[^)]+)\)")


def detect() -> list[Device]:
    tool = find_tool("nvidia-smi", "NVIDIA GPU")
    gpus = _query(tool)
    divided = [fields.get("mig.mode.current") == "Enabled" for fields in gpus]
    listing = ask(tool, "-L").text if any(divided) else ""
    devices: list[Device] = []
    by_index, by_uuid = {}, {}
    for position, fields in enumerate(gpus):
        gpu = _gpu(fields, position)
        parts = _instances(gpu, listing) if divided[position] else [gpu]
        devices += parts
        # To CUDA, a divided GPU's own id means its first instance.
        by_index[gpu.id] = by_uuid[fields.get("uuid", "")] = parts[0]
        by_uuid |= {part.id: part for part in parts}

    def find(listed: str) -> Device | None:
        if not listed.startswith(("GPU-", "MIG-")):
            return by_index.get(listed)
        starting_so = [device for uuid, device in by_uuid.items() if uuid.startswith(listed)]
        return by_uuid.get(listed) or (starting_so[0] if len(starting_so) == 1 else None)

    return visible(devices, _VARIABLE, find, _NAMING)


def _query(tool: str) -> list[dict[str, str]]:
    """Each GPU's fields. An old driver refuses a whole query for one field that it does not know."""
    wanted = [*_IDENTITY, *_FAULTS]
    while True:
        answer = ask(tool, f"--query-gpu={','.join(wanted)}", "--format=csv")
        refused = _REFUSED_FIELD.search(answer.text)
        if not refused or refused[1] not in wanted:
            return _rows(answer)
        wanted.remove(refused[1])


def _rows(answer: ToolOutput) -> list[dict[str, str]]:
    if "No devices were found" in answer.text:
        raise InputError(
            f"This machine shows no NVIDIA GPU: {answer.tool} found none. Choose another `pool.accelerator`."
        )
    # Warnings come as lines of their own. The tool quotes nothing.
    lines = [line for line in answer.text.splitlines() if re.search(r"\w.*,", line) and not line.startswith("WARNING")]
    header, *rows = list(csv.reader(lines, quoting=csv.QUOTE_NONE)) or [[]]
    names = [name.partition("[")[0].strip().lower() for name in header]
    # It exits with 14 for a damaged infoROM, after a complete answer.
    if answer.exit_code not in (0, 14) or "name" not in names or {len(row) for row in rows} != {len(names)}:
        raise answer.unusable()
    return [dict(zip(names, map(str.strip, row), strict=True)) for row in rows]


def _gpu(fields: dict[str, str], position: int) -> Device:
    total, used, free = (_gib(fields.get(f"memory.{kind}", "")) for kind in ("total", "used", "free"))
    if free is None and total is not None and used is not None:
        free = total - used
    faults = [name for name, bad in _FAULTS.items() if re.fullmatch(bad, fields.get(name, ""))]
    faults += [name for name in (*_IDENTITY, *_FAULTS) if _UNREACHABLE.search(fields.get(name, ""))][:1]
    said = ", ".join(f"{name} as {fields[name]}" for name in dict.fromkeys(faults))
    return Device(
        id=fields.get("index", str(position)),
        name=fields["name"],
        memory_gib=total,
        free_gib=free,
        problem=f"nvidia-smi gives {said}" if said else None,
        model=next((model for model, name in _MODELS.items() if re.search(rf"\b{name}\b", fields["name"])), None),
    )


def _gib(amount: str) -> float | None:
    mebibytes = re.fullmatch(r"(\d+)\s*(MiB)?", amount)
    return int(mebibytes[1]) / 1024 if mebibytes else None


def _instances(gpu: Device, listing: str) -> list[Device]:
    """What a GPU in MIG mode is divided into. The listing gives an instance's memory only in its profile's name."""
    section = re.search(rf"^GPU {re.escape(gpu.id)}:.*((?:\n +MIG .*)*)", listing, re.MULTILINE)
    if section is None:
        return [replace(gpu, name=f"{gpu.name} (MIG mode)")]
    instances = [
        Device(found["uuid"], f"{gpu.name} MIG {found['profile']}", float(found["size"]), None, gpu.problem)
        for found in _INSTANCE.finditer(section[1])
    ]
    return instances or [replace(gpu, problem=gpu.problem or "it is in MIG mode, and has no instance")]
