"""A model of device (`DeviceModel`), and one device of a machine (`Device`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from reprise.artifacts.errors import InputError

SPECS = Path(__file__).parents[1] / "images" / "specs"
DEVICE_TYPE_LABEL = "ray.io/accelerator-type"


@dataclass(frozen=True)
class DeviceModel:
    """A model of device, which `pool.device` names. It decides the engine environment and the memory plan."""

    spec: Path
    """The environment spec for SGLang with either trainer."""
    memory_gib: float | None = None
    """The memory of one device. None if the model does not fix it."""
    specs: Mapping[tuple[str, str], Path] = field(default_factory=dict)
    """The specs of other pairs of engines, keyed by (`train.backend`, `rollout.backend`)."""
    per_host: int = 8
    """How many of them a usual host has."""

    def spec_for(self, trainer: str, generator: str) -> Path:
        if (trainer, generator) not in self.specs and generator != "sglang":
            raise InputError(f"No image has {generator} with {trainer} for these devices. Set rollout.backend=sglang.")
        return self.specs.get((trainer, generator), self.spec)


def with_vllm(spec: Path) -> dict[tuple[str, str], Path]:
    """`DeviceModel.specs` for one spec that has vLLM and both trainers."""
    return {("megatron", "vllm"): spec, ("fsdp", "vllm"): spec}


@dataclass(frozen=True)
class Device:
    """One device that `Accelerator.detect` has found."""

    id: str
    """Its id in the visible-devices variable."""
    name: str
    memory_gib: float | None
    free_gib: float | None
    problem: str | None = None
    """The fault that the vendor's tool reports. None for a healthy device."""
    model: str | None = None
    """Its key in `Accelerator.models`. None for a model that is not listed there."""
