"""The interface of an accelerator: everything that the rest of Reprise may ask about a type of device."""

# ruff: noqa: B027 (an empty method is an optional hook)

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.devices import Device, DeviceModel
from reprise.engines.accelerators.megatron_settings import RawSetting

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Precision, Recipe


class Accelerator(ABC):
    """A type of device, such as NVIDIA's GPUs. cuda.py is a whole example.

    A subclass must give the first six attributes, `detect` and `fastest_precision`. Everything else is optional,
    and has a default that suits a device which torch and the engines support as they are.

    The control plane creates these objects too, without arguments, and has no torch. So import torch and the
    vendor's libraries inside methods.
    """

    # Required

    name: ClassVar[str]
    """Its name in `pool.accelerator`."""
    models: ClassVar[Mapping[str, DeviceModel]]
    """The models of device, by their name in `pool.device`. The first is the default."""
    torch_device: ClassVar[str]
    """torch's device type, as in `tensor.to("cuda")`."""
    ray_resource: ClassVar[str]
    """The Ray resource that counts the devices. It must be one whose devices Ray numbers, such as GPU or NPU."""
    collective_backend: ClassVar[str]
    """The backend of `torch.distributed`, such as nccl."""
    visible_devices_variable: ClassVar[str | None] = None
    """The variable that lists the devices that a process may use. Leave it None only if the device is the host."""

    @abstractmethod
    def detect(self) -> list[Device]:
        """This machine's devices that the visible-devices variable allows. Raises InputError if there are none."""

    @abstractmethod
    def fastest_precision(self) -> Precision:
        """The precision to use when `model.precision` is `auto`."""

    # Optional: devices and collectives

    has_ipc: ClassVar[bool] = False
    """Whether two processes of one device can share its memory. If not, colocated runs must sync through disk."""
    interface_variables: ClassVar[tuple[str, ...]] = ("GLOO_SOCKET_IFNAME",)
    """The variables that are set to `pool.network_interface`."""
    sync_bucket_bytes: ClassVar[int] = 512 << 20
    """The most that one message of a weight sync carries, unless a single tensor is larger."""

    def take_device(self, device: str) -> None:
        """Makes the device with this Ray id current in a rank, before its first process group.

        It is needed unless Ray shows each rank only its own device. `ordinal_of` gives torch's index for the id.
        """

    def synchronize(self) -> None:
        """Waits for the work that this process has queued on its device."""
        import torch

        getattr(torch, self.torch_device).synchronize()

    def release_memory(self) -> None:
        """Frees the device memory that this process's allocator has cached."""
        import torch

        if empty_cache := getattr(getattr(torch, self.torch_device), "empty_cache", None):
            empty_cache()

    @contextmanager
    def peak_memory(self) -> Iterator[Callable[[], int]]:
        """Gives a function that tells, after the block, the most bytes that its tensors took on the device."""
        import torch

        module = getattr(torch, self.torch_device)
        module.reset_peak_memory_stats()
        yield module.max_memory_allocated

    @contextmanager
    def share_tensor(self, tensor: Any) -> Iterator[Any]:
        """With `has_ipc`: gives a handle, by which another process can read a tensor that fills its storage.

        It is valid during the block. It must be plain data for JSON, since a link asks for no key.
        """
        self.synchronize()
        # As torch.multiprocessing does, whose own handles must be pickled. The first field is this process's device.
        _, *fields = getattr(tensor._typed_storage(), f"_share_{self.torch_device}_")()
        yield [each.hex() if isinstance(each, bytes) else each for each in fields]

    def read_shared_tensor(self, handle: Any, size: int, dtype: Any) -> Any:
        """With `has_ipc`: the flat tensor behind such a handle. It must stay valid after the block has ended."""
        import torch

        fields = [bytes.fromhex(each) if isinstance(each, str) else each for each in handle]
        device = getattr(torch, self.torch_device).current_device()
        storage = getattr(torch.TypedStorage, f"_new_shared_{self.torch_device}")(device, *fields)
        shared = torch.empty(0, dtype=dtype, device=storage.device).set_(storage.untyped(), 0, (size,), (1,))
        tensor = shared.clone()
        self.synchronize()
        return tensor

    def check_collectives(self) -> Sequence[str]:
        """Extra checks for the doctor, called on every rank of the default group. Returns the problems found."""
        return ()

    # Optional: processes and containers

    toolkit: ClassVar[str | None] = None
    """The folder of the vendor's toolkit. Entries of PYTHONPATH under it are passed on to the engines."""
    kubernetes_resource: ClassVar[str | None] = None
    """The resource that a worker pod requests for each device. With None it requests no device."""
    driver_mounts: ClassVar[Mapping[str, str]] = {}
    """Paths of the host that a pod needs at the same place, each mapped to `File` or `Directory`."""

    def pool_environment(self, timeout_seconds: int) -> dict[str, str]:
        """Environment variables for every process of a job, on any node, with or without a device."""
        return {}

    def environment(self, busy_processes: int) -> dict[str, str]:
        """Environment variables for a trainer rank or a generator, when this many processes compute at once."""
        return {}

    def prepare_driver(self) -> None:
        """Runs at the start of a job's driver, whose node may have no device, and of each rollout worker."""

    # Optional: the trainers

    has_transformer_engine: ClassVar[bool] = False
    """Whether Megatron's model is built from Transformer Engine's layers, or else from its plain torch layers."""
    megatron_settings: ClassVar[Mapping[str, RawSetting]] = {}
    """Keys of `train.raw` that only this accelerator accepts."""
    logits_per_chunk: ClassVar[int] = 1 << 28
    """How many logits a rank holds at a time. Each takes about 10 bytes, and each chunk adds one more gradient."""
    attention_precisions: ClassVar[tuple[Precision, ...]] = ("float32", "bfloat16")
    """Those that `attention_kernel` has. In any other, torch's own attention is called for each sequence."""

    def trainer_environment(self, shares_tensors: bool) -> dict[str, str]:
        """More environment variables for a rank of the trainer, the reference or the old policy.

        With `shares_tensors`, `share_tensor` must work in it.
        """
        return {}

    def prepare_megatron(self, settings: Mapping[str, Any]) -> None:
        """Runs in each Megatron rank before Megatron-core is imported. `settings` will go to its TransformerConfig."""

    def prepare_transformers(self) -> None:
        """Runs before transformers' models are imported: in an FSDP rank, a conversion job and a vLLM server."""

    def vendors_skeleton(self, folder: Path, precision: Precision) -> Any | None:
        """The vendor's own implementation of the model in `folder`, for an FSDP rank. None uses transformers'.

        It must have the same modules and parameter names and shapes as transformers', in float32 on `meta`.
        """
        return None

    def attention_kernel(self, scale: float) -> AttentionKernel | None:
        """A fused kernel for one attention layer. With None, torch's own attention is called for each sequence."""
        return None

    # Optional: SGLang

    cache_tokens: ClassVar[int | None] = None
    """The KV cache of either generator, unless the recipe sets one or a response needs more. None takes free memory."""

    def sglang_flags(self, releases_memory: bool) -> list[str]:
        """Flags for the server. With `releases_memory`, it must be able to free its memory for a colocated trainer."""
        return [f"--device={self.torch_device}", *(["--enable-memory-saver"] if releases_memory else [])]

    def sglang_environment(self, ranks: int) -> dict[str, str]:
        """Environment variables for a server of this many ranks. The visible-devices variable lists its devices."""
        return {}

    def prepare_sglang(self) -> None:
        """Runs in every process of a server, before SGLang is imported."""

    def verify_sglang(self) -> None:
        """Runs once SGLang has loaded its plug-ins. Raises if `prepare_sglang` did not take effect."""

    # Optional: vLLM

    def vllm_flags(self, releases_memory: bool) -> list[str]:
        """As `sglang_flags`."""
        return ["--enable-sleep-mode"] if releases_memory else []

    def vllm_environment(self, ranks: int) -> dict[str, str]:
        """As `sglang_environment`."""
        return {}

    def require_for_vllm(self, recipe: Recipe, linear_attention: bool, precision: Precision) -> None:
        """Raises InputError, before a run starts, for settings that vLLM cannot serve on this accelerator."""

    def prepare_vllm(self, arguments: Any, config: Mapping[str, Any]) -> None:
        """Runs in a server's first process, with the model's config.json. It may change vLLM's parsed `arguments`."""

    def prepare_vllm_rank(self, model_runner: Any) -> None:
        """Runs in each rank of a server, before the first request."""

    def before_vllm_update(self, model: Any) -> None:
        """Runs in each rank of a server, before the first tensor of a weight update."""

    # Optional: hardware that several ranks share, as they do a CPU's cores

    def local_devices(self, needed: int) -> int:
        """How many devices a local pool declares for a job that needs this many. Raises InputError if too few."""
        if (found := len(self.detect())) < needed:
            variable = self.visible_devices_variable or ""
            if variable in os.environ:
                raise InputError(
                    f"The recipe needs {needed} devices, but {variable}={os.environ[variable]} leaves {found}. "
                    "List more there, or ask for fewer."
                )
            raise InputError(f"The recipe needs {needed} devices, but this machine has {found}. Ask for fewer.")
        return needed

    def whole_devices(self, devices: int, nodes: int) -> int:
        """How many pieces of hardware are behind this many of the pool's devices. MFU is measured against them."""
        return devices

    def whole_device(self) -> AbstractContextManager[None]:
        """Within the block, this process computes on all of its piece of hardware, to measure its peak FLOPS."""
        return nullcontext()

    def sharing_environment(self) -> dict[str, str]:
        """More environment variables, for an engine that may borrow the share of those that are idle."""
        return {}

    def computing(self) -> AbstractContextManager[None]:
        """Wraps each call to a rank of the trainer, the reference or the old policy."""
        return nullcontext()

    # Helpers, which a subclass calls and need not override

    def model(self, device: str | None) -> DeviceModel:
        """The model that `pool.device` names, or the default one."""
        if device is not None and device not in self.models:
            known = ", ".join(self.models)
            raise InputError(f"`pool.device` is `{device}`, which is no model of `{self.name}`. Use one of: {known}.")
        return self.models[device or next(iter(self.models))]

    def ordinal_of(self, device: str) -> int:
        """torch's index, in this process, of the device with this Ray id."""
        visible = os.environ.get(self.visible_devices_variable or "")
        return visible.split(",").index(device) if visible else int(device)

    def require_ipc(self) -> None:
        """Raises InputError unless a colocated replica can take the weights from the trainer's memory."""
        if not self.has_ipc:
            raise InputError(
                f"On `{self.name}`, two processes of one device cannot share its memory. "
                "With `placement.colocate`, set rollout.sync=disk."
            )


class Sequences(NamedTuple):
    """Where the sequences of a packed row start and end."""

    bounds: Any
    """The cumulative lengths from 0 (`cu_seqlens`), as an int32 tensor on the device."""
    ends: list[int]
    """The same without the leading 0, on the host."""
    longest: int


AttentionKernel = Callable[[Any, Any, Any, Sequences, Sequences], Any]
"""Causal attention within each packed sequence, over queries, keys and values shaped [tokens, heads, width].

It is also given the `Sequences` of the queries and of the keys. A sequence may have fewer queries than keys, and they
then belong to its last keys: the causal mask is aligned to the bottom right.
"""
