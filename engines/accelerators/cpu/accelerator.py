"""The CPU as an accelerator. The real engines run on it, with the adaptors that lie beside this file."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.accelerators.cpu import cores
from reprise.engines.accelerators.devices import SPECS, Device, DeviceModel, with_vllm

if TYPE_CHECKING:
    from reprise.artifacts.recipe.schema import Precision, Recipe

# Without one of these, bfloat16 is emulated and several times slower than float32.
_BFLOAT16_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}


class Cpu(Accelerator):
    name = "cpu"
    models = {"cpu": DeviceModel(SPECS / "cpu.yaml", specs=with_vllm(SPECS / "cpu-vllm.yaml"))}
    torch_device = "cpu"
    ray_resource = "CPU"
    collective_backend = "gloo"
    has_ipc = True
    # All roles share the host's memory.
    cache_tokens = 16384
    logits_per_chunk = 1 << 25
    sync_bucket_bytes = 128 << 20

    def __init__(self, cpuinfo: Path = Path("/proc/cpuinfo")) -> None:
        self._cpuinfo = cpuinfo

    def detect(self) -> list[Device]:
        import psutil

        memory, count = psutil.virtual_memory(), len(os.sched_getaffinity(0))
        named = re.search(r"^model name\s*: (.+)", self._cpuinfo.read_text(), re.MULTILINE)
        name = f"{named[1] if named else platform.machine()}, {count} cores"
        return [Device("0", name, memory.total / 2**30, memory.available / 2**30, model="cpu")]

    def local_devices(self, needed: int) -> int:
        # Ranks can share a core, so any layout runs on any machine.
        return needed

    def fastest_precision(self) -> Precision:
        return "bfloat16" if _BFLOAT16_INSTRUCTIONS & set(self._cpuinfo.read_text().split()) else "float32"

    def environment(self, busy_processes: int) -> dict[str, str]:
        threads = str(max(1, len(os.sched_getaffinity(0)) // busy_processes))
        return {
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
            "SGLANG_USE_CPU_ENGINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            # torch.compile would build C++ at the first call, and need a compiler.
            "TORCHDYNAMO_DISABLE": "1",
            # As a device's allocator does, malloc keeps what is freed until `release_memory`.
            # Otherwise each step spends a quarter of its time on page faults.
            "MALLOC_MMAP_MAX_": "0",
            "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
            "THP_MEM_ALLOC_ENABLE": "1",
        }

    def sharing_environment(self) -> dict[str, str]:
        return cores.sharing_variables()

    def computing(self) -> AbstractContextManager[None]:
        return cores.sharing()

    def whole_devices(self, devices: int, nodes: int) -> int:
        return min(devices, nodes)

    @contextmanager
    def whole_device(self) -> Iterator[None]:
        import torch

        own = torch.get_num_threads()
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        try:
            yield
        finally:
            torch.set_num_threads(own)

    def release_memory(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)

    @contextmanager
    def peak_memory(self) -> Iterator[Callable[[], int]]:
        """From torch's record of each allocation and release in this thread."""
        import torch

        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            yield lambda: max(accumulate(size for _, size in changes))
        events = profile.kineto_results.events()
        changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")

    @contextmanager
    def share_tensor(self, tensor: Any) -> Iterator[Any]:
        """torch's own way needs room in /dev/shm, which a container lacks, and leaves files behind after a kill."""
        import torch

        with os.fdopen(os.memfd_create("weights"), "wb") as file:
            file.write(tensor.view(torch.uint8).numpy().data)
            file.flush()
            yield os.getpid(), file.fileno()

    def read_shared_tensor(self, handle: Any, size: int, dtype: Any) -> Any:
        import torch

        process, descriptor = handle
        return torch.from_file(f"/proc/{process:d}/fd/{descriptor:d}", shared=False, size=size, dtype=dtype)

    def sglang_flags(self, releases_memory: bool) -> list[str]:
        return [
            "--device=cpu",
            "--attention-backend=torch_native",
            "--disable-overlap-schedule",
            "--sleep-on-idle",
            # The states of linear attention would otherwise take a share of the whole machine's memory.
            "--max-mamba-cache-size=128",
        ]

    def sglang_environment(self, ranks: int) -> dict[str, str]:
        return {
            # Without this, SGLang refuses more ranks than NUMA nodes. Only its compiled kernels would bind to these.
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0"] * ranks),
            "SGLANG_EXTERNAL_MODEL_PACKAGE": f"{__package__}.sglang_models",
        }

    def prepare_sglang(self) -> None:
        from reprise.engines.accelerators.cpu.sglang_adaptor import adapt_sglang

        adapt_sglang()

    def verify_sglang(self) -> None:
        from reprise.engines.accelerators.cpu.sglang_adaptor import verify_hooks

        verify_hooks()

    def vllm_flags(self, releases_memory: bool) -> list[str]:
        return ["--enforce-eager", "--block-size=32"]

    def vllm_environment(self, ranks: int) -> dict[str, str]:
        return {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # each replica would take all the cores of a NUMA node
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single rank then needs no process beside the scheduler's
        }

    def require_for_vllm(self, recipe: Recipe, linear_attention: bool, precision: Precision) -> None:
        if linear_attention and precision != "bfloat16":
            raise InputError(
                "On a CPU, vLLM has linear attention only in bfloat16. "
                "Set model.precision=bfloat16, or rollout.backend=sglang."
            )
        if recipe.train.replay_experts:
            raise InputError(
                "On a CPU, vLLM records no experts. Remove `train.replay_experts`, or set rollout.backend=sglang."
            )

    def prepare_vllm(self, arguments: Any, config: Mapping[str, Any]) -> None:
        from reprise.engines.accelerators.cpu.vllm_adaptor import prepare_model

        prepare_model(arguments, config)

    def prepare_vllm_rank(self, model_runner: Any) -> None:
        from reprise.engines.accelerators.cpu.vllm_adaptor import fix_seeded_chunked_prefill

        fix_seeded_chunked_prefill(model_runner)

    def before_vllm_update(self, model: Any) -> None:
        from reprise.engines.accelerators.cpu.vllm_adaptor import reset_moe_kernels

        reset_moe_kernels(model)

    def prepare_megatron(self, settings: Mapping[str, Any]) -> None:
        from reprise.engines.accelerators.cpu.megatron_adaptor import adapt_megatron

        adapt_megatron()
