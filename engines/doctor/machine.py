"""Checks of one machine: its devices, its free memory and disk, and the versions of its packages."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from reprise.artifacts.files.disk import amount, free_bytes
from reprise.artifacts.formats.doctor import Check, CheckedDevice, CheckState, KnownGood
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.devices import Device
from reprise.engines.accelerators.vendor_tools import DegradedDevice
from reprise.engines.images.containerfile import IMAGE_VARIABLE
from reprise.engines.system.memory import available_memory

# An idle device's driver holds about a twentieth of its memory.
_IDLE_SHARE, _USABLE_SHARE = 0.9, 0.1
_LOW_BYTES, _FULL_BYTES = 1e9, 50e6
_SHARED_MEMORY = Path("/dev/shm")


def describe_device(device: Device) -> CheckedDevice:
    memory, free = (None if gib is None else round(gib, 2) for gib in (device.memory_gib, device.free_gib))
    return CheckedDevice(
        id=device.id, name=device.name, model=device.model, memory_gib=memory, free_gib=free, healthy=not device.problem
    )


def check_device(device: Device, accelerator: Accelerator, wanted: str | None) -> list[Check]:
    """Checks its health, its free memory, and that it is of the model `wanted`, which is `pool.device`."""
    found = list(_device_problems(device, accelerator, wanted)) or [("passed", "has no known fault")]
    return [Check(name="device", state=state, detail=f"{device.id} ({device.name}) {text}") for state, text in found]


def _device_problems(device: Device, accelerator: Accelerator, wanted: str | None) -> Iterator[tuple[CheckState, str]]:
    if device.problem:
        state: CheckState = "warning" if isinstance(device, DegradedDevice) else "failed"
        yield state, f"is not healthy: {device.problem}. Have it repaired, or leave it out of the pool."
    if not accelerator.visible_devices_variable:
        return  # it is the host, whose memory has a check of its own

    name, planned = wanted or next(iter(accelerator.models)), accelerator.model(wanted)
    if device.model not in accelerator.models:
        yield "warning", f"is none of the models that Reprise knows: {', '.join(accelerator.models)}."
    elif accelerator.model(device.model).spec != planned.spec:
        yield "failed", f"is a {device.model}, but the engines are for a {name}. Set `pool.device={device.model}`."
    elif wanted and wanted != device.model:
        yield "warning", f"is a {device.model}, but `pool.device` is {wanted}."
    elif device.memory_gib and planned.memory_gib and device.memory_gib < _IDLE_SHARE * planned.memory_gib:
        yield (
            "warning",
            f"has {device.memory_gib:.0f} GiB, and `pool.device={name}` stands for {planned.memory_gib:.0f}.",
        )

    if device.memory_gib and device.free_gib is not None and device.free_gib < _IDLE_SHARE * device.memory_gib:
        yield (
            "failed" if device.free_gib < _USABLE_SHARE * device.memory_gib else "warning",
            f"has only {device.free_gib:.1f} of {device.memory_gib:.1f} GiB free. Another process may be using it.",
        )


def check_host(workspace: Path, accelerator: Accelerator) -> list[Check]:
    checks = [_check_free("host memory", available_memory(), "is available", "End other programs.")]
    checks.append(_check_disk(workspace, "the workspace", "`reprise gc --dry-run` lists what can go."))
    checks.append(_check_disk(Path(tempfile.gettempdir()), "temporary files", "Make room, or set TMPDIR."))
    if accelerator.visible_devices_variable and _SHARED_MEMORY.is_dir():
        free, advice = shutil.disk_usage(_SHARED_MEMORY).free, "Collectives use it: give the container more."
        checks.append(_check_free("shared memory", free, f"is free in {_SHARED_MEMORY}", advice))
    return checks


def _check_disk(folder: Path, purpose: str, advice: str) -> Check:
    check = _check_free("disk", free := free_bytes(folder), f"is free for {purpose}", advice)
    detail = f"the disk of {folder} has only {amount(free)} free for {purpose}. {advice}"
    return check if check.state == "passed" else check.model_copy(update={"detail": detail})


def _check_free(name: str, free: int, where: str, advice: str) -> Check:
    if free >= _LOW_BYTES:
        return Check(name=name, state="passed", detail=f"{amount(free)} {where}")
    state: CheckState = "failed" if free < _FULL_BYTES else "warning"
    return Check(name=name, state=state, detail=f"only {amount(free)} {where}. {advice}")


def installed_versions(known_good: KnownGood) -> dict[str, str | None]:
    """Read from package metadata, since importing the engines takes many seconds."""
    return {name: _version(name) for name in known_good.versions}


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        # Vendors' images often put a source tree on the path, as with `megatron` for megatron-core.
        module = distribution.removesuffix("-core").replace("-", "_")
        return "of an unknown version" if find_spec(module) else None


def check_versions(installed: Mapping[str, str | None], known_good: KnownGood) -> list[Check]:
    found: list[tuple[CheckState, str]] = []
    for name, good in known_good.versions.items():
        if (version := installed[name]) is None:
            found.append(("failed", f"{name} is not installed. The known-good set has {good}."))
        # What follows a `+` names a build of the same release.
        elif version.partition("+")[0] != good.partition("+")[0]:
            advice = f" Remove the workspace's images/{known_good.digest}, to have it built again." * known_good.exact
            state: CheckState = "failed" if known_good.exact else "warning"
            found.append((state, f"{name} is {version}, and the known-good set has {good}.{advice}"))
    if (image := os.environ.get(IMAGE_VARIABLE, known_good.digest)) != known_good.digest:
        found.append(("warning", f"the image was built for the settings {image}, and these are {known_good.digest}."))
    found = found or [("passed", ", ".join(f"{name} {version}" for name, version in installed.items()))]
    return [Check(name="versions", state=state, detail=detail) for state, detail in found]


def compare_nodes(installed: Mapping[str, Mapping[str, str | None]]) -> list[Check]:
    """An image may differ from the known-good set on purpose, but all nodes must have the same versions."""
    (first, reference), *others = installed.items()
    return [
        Check(name="versions", state="failed", detail=f"{name} is {own}, but {other} on node {first}.", node=node)
        for node, versions in others
        for name, own in versions.items()
        if own and (other := reference[name]) and own != other
    ]
