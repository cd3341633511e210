"""What both back ends need to save and read their checkpoints, which are torch distributed checkpoints."""

import dataclasses
import enum
import math
import pickle
import random
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.utils import _create_file_view

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.documents import DamagedError
from reprise.engines.models.batching import in_batches
from reprise.engines.system.memory import available_memory
from reprise.engines.trainers.base import Progress
from reprise.engines.trainers.ops.collectives import from_all_ranks

Staging = Callable[[torch.Tensor], torch.Tensor]
_FILE_BYTES = 1 << 30
# Of the available memory. The rest is for what training takes meanwhile.
_MOST_SHARE_FOR_A_COPY = 0.5
_PLAIN_NAMES = {("torch", "Size"), ("torch.serialization", "_get_layout"), ("pathlib", "PosixPath")}


class Checkpointer(Protocol):
    """A back end's part of the Trainer methods of the same names."""

    def checksums(self) -> dict[str, int]: ...

    def begin_save(self, folder: Path, progress: Progress) -> None: ...

    def finish_save(self, wait: bool) -> bool: ...

    def load(self, folder: Path) -> Progress: ...


class BackgroundSave:
    """A save that a thread of each rank writes from a copy in the host's memory, while training goes on.

    If a host has no room for the copy, training waits, and the tensors go from the devices to the disk.
    """

    def __init__(self, timeout_seconds: int) -> None:
        self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))
        """The threads' own, so that their messages stay apart from those of training."""
        self._thread = futures.ThreadPoolExecutor(1)
        self._writing: futures.Future[Any] | None = None

    def begin(
        self,
        folder: Path | str,
        size: int,
        state_of: Callable[[Staging], dict[str, Any]],
        planner: dcp.SavePlanner | None = None,
    ) -> None:
        """`state_of` passes each of this rank's tensors, which take `size` bytes, through the function it is given."""
        write = partial(dcp.save, storage_writer=_Writer(folder), planner=planner, process_group=self.group)
        if _hosts_have_room(size):
            self._writing = self._thread.submit(write, state_of(_copy_on_host))
            return
        try:
            write(state_of(torch.Tensor.detach))  # in this thread, whose device is set
        except (CheckpointException, OSError, RuntimeError) as error:
            raise EngineError(cause_of(error)) from None

    def finish(self, wait: bool) -> bool:
        if not self._writing:
            return True
        done, _ = futures.wait([self._writing], None if wait else 0)
        if not all(from_all_ranks(bool(done))):
            return False
        error, self._writing = self._writing.exception(), None
        raise_together(cause_of(error) if error else None)
        return True


def _copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _hosts_have_room(size: int) -> bool:
    ranks = from_all_ranks((socket.gethostname(), size, available_memory()))
    needed = Counter[str]()
    for host, own, _ in ranks:
        needed[host] += own
    return all(needed[host] <= _MOST_SHARE_FOR_A_COPY * available for host, _, available in ranks)


class _Writer(dcp.FileSystemWriter):
    """Gives each rank several files, since torch keeps a file's tensors in the host's memory until it is closed."""

    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # or it would use the device

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[Any]]:
        results = []
        files = in_batches(plan.items, lambda item: item.tensor_storage_size() or 1, _FILE_BYTES)
        for number, items in enumerate(files):
            name = dataclasses.replace(plan.storage_data, prefix=plan.storage_data.prefix + f"{number}_" * bool(number))
            results += super().write_data(dataclasses.replace(plan, items=items, storage_data=name), planner).wait()
        written = torch.futures.Future[list[Any]]()
        written.set_result(results)
        return written


def raise_together(problem: str | None) -> None:
    for each in filter(None, from_all_ranks(problem)):
        raise EngineError(each)


def summed_over_ranks(checksums: Mapping[str, int]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in from_all_ranks(checksums):
        total.update(each)
    return dict(sorted(total.items()))


def random_state(device: torch.device) -> dict[str, Any]:
    module = torch.get_device_module(device)
    return {
        "python": random.getstate(),
        "torch": torch.get_rng_state(),
        "device": {device.type: module.get_rng_state()} if hasattr(module, "get_rng_state") else {},
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if device.type in state["device"]:
        torch.get_device_module(device).set_rng_state(state["device"][device.type])


def cause_of(error: BaseException) -> str:
    if isinstance(error, CheckpointException) and error.failures:
        error, _ = next(iter(error.failures.values()))
    return str(error).partition("\n")[0]


def unreadable(folder: Path, error: BaseException) -> EngineError:
    return EngineError(
        f"The checkpoint {folder} cannot be read: {cause_of(error)}. If it is damaged, remove it and retry."
    )


class Chunks:
    """Reads the tensors of a checkpoint one at a time in a single process, from the chunks that its ranks wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise self.damaged(f"its .metadata cannot be read ({error})") from None
        entries = self._metadata.state_dict_metadata.items()
        self.entries = {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}

    def read(self, key: str, chunks: Sequence[dcp.ChunkStorageMetadata], shape: Sequence[int]) -> torch.Tensor:
        """`shape` is of the last axes, which the chunks fill."""
        if len(chunks := [each for each in chunks if math.prod(each.sizes)]) == 1:
            return self._read_chunk(key, chunks[0]).reshape(shape)
        whole = torch.empty(shape, dtype=self.entries[key].properties.dtype)
        for chunk in chunks:
            box = zip(chunk.offsets[-len(shape) :], chunk.sizes[-len(shape) :], strict=True)
            whole[tuple(slice(start, start + size) for start, size in box)] = self._read_chunk(key, chunk)
        return whole

    def damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self._folder} is damaged: {problem}. Use another, or copy it again.")

    def _read_chunk(self, key: str, chunk: dcp.ChunkStorageMetadata) -> torch.Tensor:
        place = self._metadata.storage_data[dcp.metadata.MetadataIndex(key, chunk.offsets)]
        try:
            with (self._folder / Path(place.relative_path).name).open("rb") as file:
                return torch.load(_create_file_view(file, place.offset, place.length), "cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            raise self.damaged(f"{key} cannot be read from {place.relative_path}") from None


class _MetadataUnpickler(pickle.Unpickler):
    """Builds torch's records of a checkpoint and nothing else, so one from elsewhere cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in ("torch", "pathlib") and "." not in name:
            found = super().find_class(module, name)
            is_record = dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta)
            if (module, name) in _PLAIN_NAMES or isinstance(found, torch.dtype):
                return found
            if is_record and found.__module__.startswith("torch.distributed.checkpoint."):
                return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")
