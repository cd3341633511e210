"""What the rest of Reprise may ask of a type of device."""

from abc import ABC, abstractmethod
from typing import ClassVar

from reprise.artifacts.recipe.schema import Precision


class Accelerator(ABC):
    """The control plane creates these too, so import torch and vendor libraries inside methods."""

    name: ClassVar[str]
    torch_device: ClassVar[str]
    ray_resource: ClassVar[str]
    collective_backend: ClassVar[str]
    shared_device_backend: ClassVar[str]
    """For a group in which two ranks share a device, which vendors' own collectives refuse."""
    visible_devices_variable: ClassVar[str | None]

    @abstractmethod
    def local_devices(self, needed: int) -> int:
        """How many devices a pool on this machine offers to a job that needs this many."""

    @abstractmethod
    def fastest_precision(self) -> Precision: ...

    @abstractmethod
    def environment(self, busy_processes: int) -> dict[str, str]:
        """Variables for an engine process, when this many compute on the machine at once."""

    @abstractmethod
    def release_memory(self) -> None:
        """Gives back what this process's allocator holds unused."""

    @abstractmethod
    def sglang_flags(self, releases_memory: bool) -> list[str]: ...

    @abstractmethod
    def sglang_environment(self, ranks: int) -> dict[str, str]: ...

    @abstractmethod
    def prepare_sglang(self) -> None:
        """Runs in every process of an SGLang server, before SGLang is imported."""

    @abstractmethod
    def verify_sglang(self) -> None:
        """Runs once SGLang has loaded its plug-ins. Raises if what was prepared did not take effect."""

    @abstractmethod
    def prepare_transformers(self) -> None:
        """Runs before a model of transformers is imported."""

    @abstractmethod
    def prepare_megatron(self) -> None:
        """Runs in every trainer rank, before Megatron-core is imported."""
