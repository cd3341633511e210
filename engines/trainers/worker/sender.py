"""The trainer's side of weight sync: gathers a bucket at a time on rank 0, which broadcasts it or writes it."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.disk import describe_room
from reprise.artifacts.files.tensor_files import TensorType
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.batching import in_batches
from reprise.engines.models.checksums import checksum, part_of
from reprise.engines.models.hugging_face import write_model
from reprise.engines.models.weight_map import Weight
from reprise.engines.system.process_groups import host_store, join_group
from reprise.engines.system.transfer import Bucket, Rendezvous
from reprise.engines.trainers.base import BUCKET_BYTES, TrainerSettings
from reprise.engines.trainers.worker.engine import Weights


class WeightSender:
    """Implements Trainer's methods for weight sync."""

    def __init__(self, sharded: Weights, settings: TrainerSettings) -> None:
        self._sharded = sharded
        self._settings = settings
        self._accelerator = find_accelerator(settings.accelerator)
        self._timeout = timedelta(seconds=settings.sync_timeout_seconds)
        capacity = BUCKET_BYTES // getattr(torch, settings.precision).itemsize
        self._buckets = in_batches(sharded.weights, lambda weight: weight.size, capacity)
        self._sent_checksums: dict[str, int] = {}
        """By part, of what has been sent since `begin_sync`. Only rank 0 has them."""
        self._stores: dict[str, tuple[dist.Store, Rendezvous]] = {}
        self._groups: dict[str, dist.ProcessGroup] = {}

    def open_sync_group(self, receiver: str, host: str, ranks: int) -> Rendezvous | None:
        if dist.get_rank() != 0:
            return None
        backend = self._accelerator.sync_backend(self._settings.colocated)
        _, rendezvous = self._stores[receiver] = host_store(host, 1 + ranks, backend, self._timeout)
        return rendezvous

    def join_sync_group(self, receiver: str) -> str | None:
        if dist.get_rank() == 0:
            try:
                self._groups[receiver] = join_group(*self._stores[receiver], 0, self._timeout)
            except RuntimeError as error:
                return _first_line(error)
        return None

    def close_sync_group(self, receiver: str) -> None:
        self._stores.pop(receiver, None)
        if group := self._groups.pop(receiver, None):
            dist.destroy_process_group(group)

    def buckets(self) -> list[Bucket]:
        return [
            Bucket({name: shape for weight in bucket for name, shape in weight.parts.items()}, self._settings.precision)
            for bucket in self._buckets
        ]

    def begin_sync(self, checked: Sequence[str]) -> None:
        self._sent_checksums = dict.fromkeys(checked, 0)

    def sent_checksums(self) -> dict[str, int]:
        return self._sent_checksums

    def send(self, bucket: int, receivers: Sequence[str]) -> dict[str, str]:
        tensors = list(self._gather(self._buckets[bucket]))
        failures: dict[str, str] = {}
        # All start before any is waited for, so that a receiver that hangs keeps no other from its bucket.
        started = []
        for receiver in receivers:
            try:
                for tensor in tensors:
                    started.append((receiver, dist.broadcast(tensor, 0, self._groups[receiver], async_op=True)))
            except RuntimeError as error:
                failures[receiver] = _first_line(error)
        for receiver, work in started:
            try:
                if receiver not in failures:
                    work.wait(self._timeout)
            except RuntimeError as error:
                failures[receiver] = _first_line(error)
        return failures

    def write_weights(self, folder: Path) -> None:
        tensors = (tensor.cpu() for tensor in self._gather(self._sharded.weights))
        types = {
            name: TensorType(shape, each.precision) for each in self.buckets() for name, shape in each.shapes.items()
        }
        try:
            if dist.get_rank() == 0:
                write_model(types, tensors, self._settings.model, folder)
        except OSError as error:
            room = describe_room(folder, sum(each.bytes for each in types.values()))
            raise EngineError(
                f"The weights could not be written for the generators: {error.strerror}. {room}"
            ) from None
        finally:
            for _ in tensors:  # the other ranks send their shards whatever happens here
                pass

    def _gather(self, weights: Sequence[Weight]) -> Iterator[torch.Tensor]:
        for weight in weights:
            for name, tensor in self._sharded.gather(weight).items():
                if (part := part_of(name)) in self._sent_checksums and tensor.is_floating_point():
                    self._sent_checksums[part] += checksum(tensor.detach())
                yield tensor


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
