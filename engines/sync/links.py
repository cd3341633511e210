"""The two ends of a link, which carries buckets from one trainer rank to one rank of a receiver.

Each link is a process group of its own, so a receiver that dies or hangs fails alone. A transfer is started and later
finished, so that either end can work in between.
"""

import json
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.sync.plan import Link
from reprise.engines.system.process_groups import join_group

SENDER, RECEIVER = 0, 1
BUCKETS_KEY = "buckets"
"""Under this key, a link's store has the description of the buckets."""
_HANDLE_BYTES = 4096


class CollectiveEnd:
    """Between two devices, over the vendor's collective library."""

    def __init__(self, group: dist.ProcessGroup, accelerator: Accelerator, timeout: timedelta) -> None:
        self._group = group
        self._accelerator = accelerator
        self._timeout = timeout

    def start_sending(self, flat: torch.Tensor) -> Callable[[], object]:
        work = dist.broadcast(flat, SENDER, self._group, async_op=True)
        return lambda: work.wait(self._timeout)

    def start_receiving(self, size: int, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        flat = torch.empty(size, dtype=dtype, device=self._accelerator.torch_device)
        work = dist.broadcast(flat, SENDER, self._group, async_op=True)

        def finish() -> torch.Tensor:
            work.wait()
            return flat

        return finish

    def close(self) -> None:
        dist.destroy_process_group(self._group)


class SharedMemoryEnd(CollectiveEnd):
    """Between two processes of one device. The group carries only a handle to the sender's memory, and a receipt."""

    def start_sending(self, flat: torch.Tensor) -> Callable[[], object]:
        with ExitStack() as stack:
            handle = json.dumps(stack.enter_context(self._accelerator.share_tensor(flat))).encode()
            message = torch.frombuffer(bytearray(handle.ljust(_HANDLE_BYTES)), dtype=torch.uint8)
            works = [dist.broadcast(message, SENDER, self._group, async_op=True), self._receipt()]
            sharing = stack.pop_all()

        def finish() -> None:
            with sharing:
                for work in works:
                    work.wait(self._timeout)

        return finish

    def start_receiving(self, size: int, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        def finish() -> torch.Tensor:
            dist.broadcast(message := torch.empty(_HANDLE_BYTES, dtype=torch.uint8, device="cpu"), SENDER, self._group)
            flat: torch.Tensor = self._accelerator.read_shared_tensor(
                json.loads(message.numpy().tobytes()), size, dtype
            )
            self._receipt().wait()
            return flat

        return finish

    def _receipt(self) -> dist.Work:
        return dist.broadcast(torch.zeros(1, device="cpu"), RECEIVER, self._group, async_op=True)


def join_link(link: Link, store: dist.Store, end: int, accelerator: Accelerator, timeout: timedelta) -> CollectiveEnd:
    """Returns when the other end has joined too."""
    kind = SharedMemoryEnd if link.route.shares_device else CollectiveEnd
    return kind(join_group(store, link.rendezvous, end, timeout), accelerator, timeout)
