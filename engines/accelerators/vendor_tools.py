"""Helpers for `Accelerator.detect`: running a vendor's tool, and applying a visible-devices variable."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reprise.artifacts.errors import EngineError, InputError
from reprise.engines.accelerators.devices import Device

TOOL_SECONDS = 30
_HIDES_ALL = ("", "-1", "NoDevFiles")
_QUOTED_CHARACTERS = 300


class ToolError(InputError):
    """The vendor's tool is installed, but does not say which devices there are."""


class VisibilityError(InputError):
    """The machine has devices, but the visible-devices variable names them wrongly."""


@dataclass(frozen=True)
class DegradedDevice(Device):
    """A device that still works, with a problem that the vendor calls minor. The doctor only warns of it."""


@dataclass(frozen=True)
class ToolOutput:
    tool: str
    exit_code: int
    text: str

    def unusable(self) -> ToolError:
        outcome = f"failed with exit code {self.exit_code}" if self.exit_code else "gave no readable list of devices"
        text = " ".join(self.text.split())[:_QUOTED_CHARACTERS]
        return ToolError(
            f"{self.tool} {outcome}. It said: {text or 'nothing'}. Check the driver, and your access to it."
        )


def find_tool(name: str, devices: str) -> str:
    if found := shutil.which(name):
        return str(Path(found).absolute())
    raise InputError(
        f"This machine shows no {devices}: Reprise looked for `{name}` on PATH ({os.environ.get('PATH', '')}). "
        "Install the driver and put that tool on PATH, or choose another `pool.accelerator`."
    )


def run_tool(tool: str, *arguments: str) -> ToolOutput:
    from reprise.engines.system.processes import run_to_end  # late, so that this module loads without psutil

    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "output"
        try:
            exit_code = run_to_end([tool, *arguments], output, os.environ, TOOL_SECONDS)
        except EngineError:
            raise ToolError(f"{tool} did not answer in {TOOL_SECONDS} s. A device or its driver may hang.") from None
        except OSError as error:
            raise ToolError(f"{tool} cannot be run: {error.strerror}. Install the driver again.") from None
        return ToolOutput(tool, exit_code, output.read_text("utf-8-sig", errors="replace"))


def visible_devices(
    devices: Sequence[Device], variable: str, find: Callable[[str], Device | None], hint: str
) -> list[Device]:
    """The devices that the variable lists, in its order. A wrong id is refused, as a runtime would silently drop it."""
    if (value := os.environ.get(variable)) is None:
        return list(devices)
    if value.strip() in _HIDES_ALL:
        raise InputError(f"{variable}={value!r} hides every device of this machine. Unset it, or list ids in it.")
    chosen: dict[Device, str] = {}
    for listed in map(str.strip, value.removesuffix(",").split(",")):
        if (device := find(listed)) is None:
            ids = ", ".join(each.id for each in devices)
            raise VisibilityError(f"{variable}={value} names `{listed}`, but this machine's devices are {ids}. {hint}")
        if device in chosen:
            raise VisibilityError(f"{variable}={value} names device {device.id} twice. List each device once.")
        chosen[device] = listed
    return [replace(device, id=listed) for device, listed in chosen.items()]
