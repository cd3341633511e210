"""Devices, as a vendor sells them and as a machine has them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

SPECS = Path(__file__).parents[1] / "images" / "specs"
DEVICE_TYPE_LABEL = "ray.io/accelerator-type"


@dataclass(frozen=True)
class DeviceModel:
    """A value of `pool.device`."""

    spec: Path
    """The file that pins the engines for it: SGLang, and both trainers."""
    memory_gib: float | None = None
    specs: Mapping[tuple[str, str], Path] = field(default_factory=dict)
    """By `train.backend` and `rollout.backend`, for the pairs that have another file."""
    per_host: int = 8
    """How many of them a usual host has."""


def with_vllm(spec: Path) -> dict[tuple[str, str], Path]:
    """For a file that serves both trainers."""
    return {("megatron", "vllm"): spec, ("fsdp", "vllm"): spec}


@dataclass(frozen=True)
class Device:
    id: str
    """As the visible-devices variable names it."""
    name: str
    memory_gib: float | None
    free_gib: float | None
    problem: str | None = None
    """What its vendor's tool has against it."""
    model: str | None = None
    """The value of `pool.device` that it is, if any."""
