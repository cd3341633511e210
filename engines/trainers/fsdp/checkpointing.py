"""Writes and reads a torch distributed checkpoint of what is trained. Each rank handles its own rows."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.formats.checkpoints import FsdpRecord
from reprise.engines.models.checksums import checksum, state_key
from reprise.engines.trainers.base import Progress, TrainerSettings
from reprise.engines.trainers.fsdp.optimizer import FsdpOptimizer
from reprise.engines.trainers.fsdp.weights import FsdpWeights
from reprise.engines.trainers.ops.collectives import from_all_ranks
from reprise.engines.trainers.worker.checkpointing import (
    BackgroundSave,
    Staging,
    cause_of,
    raise_together,
    random_state,
    set_random_state,
    summed_over_ranks,
    unreadable,
)

_COMMON = "common.pt"


class FsdpCheckpointer:
    def __init__(
        self, weights: FsdpWeights, optimizer: FsdpOptimizer, settings: TrainerSettings, device: torch.device
    ) -> None:
        self._weights = weights
        self._optimizer = optimizer
        self._device = device
        self._dtype = getattr(torch, settings.precision)
        self._layout = [settings.train.parallel.ranks, settings.train.parallel.context]
        self._record = FsdpRecord(
            model=settings.model,
            tensors={name: each.shape for name, each in stored_tensors(settings.model).items()},
            precision=settings.precision,
            lora=settings.train.lora,
        )
        self._save = BackgroundSave(settings.timeout_seconds)

    def checksums(self) -> dict[str, int]:
        own = {name: checksum(rows.values.to(self._dtype)) for name, rows in self._weights.rows.items()}
        own |= {key: checksum(tensor.to_local()) for key, tensor in self._tensors().items()}
        return summed_over_ranks(own)

    def begin_save(self, folder: Path, progress: Progress) -> None:
        states = from_all_ranks(random_state(self._device))
        problem = None
        try:
            if dist.get_rank() == 0:
                self._record.write(folder / FsdpRecord.FILE)
                torch.save({"progress": asdict(progress), "layout": self._layout, "random": states}, folder / _COMMON)
        except (OSError, RuntimeError) as error:
            problem = cause_of(error)
        raise_together(problem)
        self._save.begin(folder, sum(each.to_local().nbytes for each in self._tensors().values()), self._tensors)

    def finish_save(self, wait: bool) -> bool:
        return self._save.finish(wait)

    def load(self, folder: Path) -> Progress:
        try:
            dcp.load(self._tensors(), checkpoint_id=folder, process_group=self._save.group)  # in place
            common = torch.load(folder / _COMMON, weights_only=True)
        except (dcp.CheckpointException, OSError, RuntimeError) as error:
            raise unreadable(folder, error) from None
        progress = Progress(**common["progress"])
        self._optimizer.set_updates_made(progress.updates - progress.skipped)
        # Under another layout, other ranks share a row, and they must draw alike.
        set_random_state(common["random"][dist.get_rank() if common["layout"] == self._layout else 0], self._device)
        return progress

    def _tensors(self, stage: Staging = torch.Tensor.detach) -> dict[str, Any]:
        return {
            state_key(kind, name): self._weights.rows[name].spread(stage(values))
            for name, state in self._optimizer.state().items()
            for kind, values in state.items()
        }
