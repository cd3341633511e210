"""What the checkpoints of both back ends have in common."""

import random
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.distributed.checkpoint import CheckpointException

from reprise.artifacts.errors import EngineError
from reprise.engines.trainers.base import Progress
from reprise.engines.trainers.collectives import from_all_ranks


class Checkpointer(Protocol):
    """As the methods of Trainer."""

    def checksums(self) -> dict[str, int]: ...

    def begin_save(self, folder: Path, progress: Progress) -> None: ...

    def finish_save(self, wait: bool) -> bool: ...

    def load(self, folder: Path) -> Progress: ...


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
    return str(error).partition("\n")[0].removeprefix("Worker failure: ")


def unreadable(folder: Path, error: BaseException) -> EngineError:
    return EngineError(
        f"The checkpoint {folder} cannot be read: {cause_of(error)}. If it is damaged, remove it and retry."
    )
