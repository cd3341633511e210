"""What the rest of Reprise may ask of a type of device."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.devices import Device, DeviceModel
from reprise.engines.accelerators.megatron_settings import RawSetting

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Precision, Recipe


class Sequences(NamedTuple):
    """Where the sequences of a row start and end: one more bound than sequences."""

    bounds: Any
    """As int32, on the device."""
    ends: list[int]
    longest: int


AttentionKernel = Callable[[Any, Any, Any, Sequences, Sequences], Any]
"""Causal attention within each sequence, over queries, keys and values shaped [tokens, heads, width].

It is given the queries' sequences and the keys'. A sequence's queries belong to the last of its keys.
"""


class Accelerator(ABC):
    """The control plane creates these too, so import torch and vendor libraries inside methods."""

    name: ClassVar[str]
    models: ClassVar[Mapping[str, DeviceModel]]
    """By their name in `pool.device`. The first is the default."""
    torch_device: ClassVar[str]
    ray_resource: ClassVar[str]
    collective_backend: ClassVar[str]
    shared_device_backend: ClassVar[str | None]
    """For a group in which two ranks share a device, which vendors' own collectives refuse."""
    visible_devices_variable: ClassVar[str | None] = None
    interface_variables: ClassVar[tuple[str, ...]] = ("GLOO_SOCKET_IFNAME",)
    kubernetes_resource: ClassVar[str | None] = None
    driver_mounts: ClassVar[Mapping[str, str]] = {}
    """Paths of the host that a container needs at the same place, each a `File` or a `Directory`."""
    toolkit: ClassVar[str | None] = None
    """The vendor's folder, whose scripts put modules on PYTHONPATH that the engines need."""
    has_transformer_engine: ClassVar[bool] = False
    megatron_settings: ClassVar[Mapping[str, RawSetting]] = {}
    """What `train.raw` takes on this type alone."""

    def model(self, device: str | None) -> DeviceModel:
        if device is not None and device not in self.models:
            known = ", ".join(self.models)
            raise InputError(f"`pool.device` is `{device}`, which is no model of `{self.name}`. Use one of: {known}.")
        return self.models[device or next(iter(self.models))]

    @abstractmethod
    def detect(self) -> list[Device]:
        """This machine's devices that the visible-devices variable allows. InputError says why there are none."""

    def local_devices(self, needed: int) -> int:
        """How many devices a pool on this machine offers to a job that needs this many."""
        if (found := len(self.detect())) < needed:
            variable = self.visible_devices_variable or ""
            if variable in os.environ:
                raise InputError(
                    f"The recipe needs {needed} devices, but {variable}={os.environ[variable]} leaves {found}. "
                    "List more there, or ask for fewer."
                )
            raise InputError(f"The recipe needs {needed} devices, but this machine has {found}. Ask for fewer.")
        return needed

    def sync_backend(self, colocated: bool) -> str:
        """For the broadcast from the trainer to a replica."""
        if (backend := self.shared_device_backend if colocated else self.collective_backend) is None:
            raise InputError(
                f"On `{self.name}`, no collective joins two processes of one device. "
                "With `placement.colocate`, set rollout.sync=disk."
            )
        return backend

    @abstractmethod
    def fastest_precision(self) -> Precision: ...

    def pool_environment(self, timeout_seconds: int) -> dict[str, str]:
        """Variables for every process of a job, on any node, with or without a device."""
        return {}

    def environment(self, busy_processes: int) -> dict[str, str]:
        """Variables for an engine process, when this many compute on the machine at once."""
        return {}

    def sharing_environment(self) -> dict[str, str]:
        """Further variables, for an engine process that may use the share of the machine of those that wait."""
        return {}

    def computing(self) -> AbstractContextManager[None]:
        """Around each call to a rank."""
        return nullcontext()

    def whole_devices(self, devices: int, nodes: int) -> int:
        """How many pieces of hardware are behind that many of the pool's devices."""
        return devices

    def whole_device(self) -> AbstractContextManager[None]:
        """Within the block, this process computes on all of its piece of hardware."""
        return nullcontext()

    def prepare_driver(self) -> None:
        """Runs at the start of a job's driver, whose node may have no device."""
        return None

    def take_device(self, device: str) -> None:
        """Makes the device with this id of Ray's the current one of a rank, before its first process group."""
        return None

    def ordinal_of(self, device: str) -> int:
        """The number that this process's runtime gives the device with this id of Ray's."""
        visible = os.environ.get(self.visible_devices_variable or "")
        return visible.split(",").index(device) if visible else int(device)

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the work that this process has given its device."""

    @abstractmethod
    def release_memory(self) -> None:
        """Gives back what this process's allocator holds unused."""

    def check_collectives(self) -> Sequence[str]:
        """What `reprise doctor` checks on this type alone, on every rank of the default group. Gives the problems."""
        return ()

    @abstractmethod
    def sglang_flags(self, releases_memory: bool) -> list[str]: ...

    @abstractmethod
    def sglang_environment(self, ranks: int) -> dict[str, str]:
        """Called in a process whose visible-devices variable lists the server's devices."""

    def prepare_sglang(self) -> None:
        """Runs in every process of an SGLang server, before SGLang is imported."""
        return None

    def verify_sglang(self) -> None:
        """Runs once SGLang has loaded its plug-ins. Raises if what was prepared did not take effect."""
        return None

    def vllm_flags(self, releases_memory: bool) -> list[str]:
        return ["--enable-sleep-mode"] * releases_memory

    def vllm_environment(self, ranks: int) -> dict[str, str]:
        """Called in a process whose visible-devices variable lists the server's devices."""
        return {}

    def require_for_vllm(self, recipe: Recipe, linear_attention: bool, precision: Precision) -> None:
        """Raises InputError for what its kernels for this type lack."""
        return None

    def prepare_vllm(self, arguments: Any, config: Mapping[str, Any]) -> None:
        """Runs in a server's first process, before vLLM reads its parsed arguments and the model's config."""
        return None

    def prepare_vllm_rank(self, model_runner: Any) -> None:
        """Runs in each of a server's ranks, before the first request."""
        return None

    def before_vllm_update(self, model: Any) -> None:
        """Runs in each of a server's ranks, before the first tensor of an update."""
        return None

    def prepare_transformers(self) -> None:
        """Runs before a model of transformers is imported."""
        return None

    def vendors_skeleton(self, folder: Path, precision: Precision) -> Any | None:
        """For an FSDP rank: the vendor's own build of this model, if it has one.

        It has the modules of transformers' build, and parameters of the same names and shapes, in float32 on `meta`.
        """
        return None

    @abstractmethod
    def prepare_megatron(self, settings: Mapping[str, Any]) -> None:
        """Runs in every trainer rank, before Megatron-core is imported. The model's config will have the settings."""

    def attention_kernel(self, scale: float) -> AttentionKernel | None:
        """For one layer. Without one, torch's own attention is called for each sequence."""
        return None
