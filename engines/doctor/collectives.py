"""Checks each collective of the default process group by value, and measures its bandwidth.

Every rank makes the same calls. To run it without Ray: torchrun ... -m reprise.engines.doctor.collectives ACCELERATOR
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from reprise.artifacts.formats.doctor import Check, Report
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator

DTYPES = ("float32", "float16", "bfloat16", "int32", "int8")
# A prime, so that no part is aligned and no pattern divides it.
_LENGTH = 1009
_UNWRITTEN = -128
_ADDENDS = 8
_TIMED_BYTES, _TIMED_HOST_BYTES, _TIMED_CALLS = 64 << 20, 2 << 20, 3


@dataclass(frozen=True)
class _Case:
    """One call of a collective, with the tensors that it fills and the values that they should then hold."""

    call: Callable[[], object]
    received: Sequence[torch.Tensor]
    expected: Sequence[torch.Tensor]
    senders: Sequence[int] = ()
    """The rank that sent each part. Empty for a sum."""


class _Cases:
    """Builds the cases. Each rank computes what the others send from a seed, so no collective is trusted."""

    def __init__(self, device: str, dtype: str, repeats: int = 1) -> None:
        self._device, self._dtype, self._repeats = device, getattr(torch, dtype), repeats
        self._rank, self._ranks = dist.get_rank(), range(dist.get_world_size())

    def all_gather(self) -> _Case:
        return self._gathered([self._message(sender) for sender in self._ranks])

    def uneven_all_gather(self) -> _Case:
        return self._gathered([self._message(sender, more=sender) for sender in self._ranks])

    def all_gather_into_tensor(self) -> _Case:
        expected = [self._message(sender) for sender in self._ranks]
        own, (whole, parts) = self._input_buffer([expected[self._rank]]), self._output_buffer(expected)
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name in later releases
        return _Case(lambda: gather(whole, own), parts, expected, self._ranks)

    def all_reduce(self) -> _Case:
        buffer = self._input_buffer(self._sum([self._rank], part) for part in self._ranks)
        expected = torch.cat([self._sum(self._ranks, part) for part in self._ranks])
        return _Case(lambda: dist.all_reduce(buffer), [buffer], [expected])

    def reduce_scatter(self) -> _Case:
        own = self._input_buffer(self._sum([self._rank], part) for part in self._ranks)
        expected = [self._sum(self._ranks, self._rank)]
        whole, parts = self._output_buffer(expected)
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        return _Case(lambda: scatter(whole, own), parts, expected)

    def broadcast(self) -> _Case:
        expected = [self._message(sender) for sender in self._ranks]
        parts = [self._output_buffer([part])[0] for part in expected]
        parts[self._rank] = self._input_buffer([expected[self._rank]])
        return _Case(lambda: [dist.broadcast(parts[root], root) for root in self._ranks], parts, expected, self._ranks)

    def all_to_all(self) -> _Case:
        own = self._input_buffer(self._message(self._rank, receiver) for receiver in self._ranks)
        expected = [self._message(sender, self._rank) for sender in self._ranks]
        whole, parts = self._output_buffer(expected)
        return _Case(lambda: dist.all_to_all_single(whole, own), parts, expected, self._ranks)

    def uneven_all_to_all(self) -> _Case:
        sent = [self._message(self._rank, receiver, more=self._rank + 2 * receiver) for receiver in self._ranks]
        expected = [self._message(sender, self._rank, more=sender + 2 * self._rank) for sender in self._ranks]
        own, (whole, parts) = self._input_buffer(sent), self._output_buffer(expected)
        sizes = [len(part) for part in expected], [len(part) for part in sent]
        return _Case(lambda: dist.all_to_all_single(whole, own, *sizes), parts, expected, self._ranks)

    def _gathered(self, expected: list[torch.Tensor]) -> _Case:
        own, parts = self._input_buffer([expected[self._rank]]), [self._output_buffer([part])[0] for part in expected]
        return _Case(lambda: dist.all_gather(parts, own), parts, expected, self._ranks)

    def _message(self, sender: int, receiver: int = 0, more: int = 0) -> torch.Tensor:
        """Whole numbers that every type holds exactly."""
        values = torch.randint(-127, 128, [_LENGTH + more], generator=_seeded(sender, receiver))
        return values.to(self._dtype).repeat(self._repeats)

    def _sum(self, senders: Iterable[int], part: int) -> torch.Tensor:
        """At most 8 ranks add to an element, so a sum is exact in int8 and bfloat16, in any order and on any pool."""
        total, stride = torch.zeros(_LENGTH, dtype=torch.int64), -(-len(self._ranks) // _ADDENDS)
        for sender in senders:
            own = total[sender % stride :: stride]
            own += torch.randint(-15, 16, own.shape, generator=_seeded(sender, part))
        return total.to(self._dtype).repeat(self._repeats)

    def _input_buffer(self, parts: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts)).to(self._device)

    def _output_buffer(self, expected: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        sizes = [len(part) for part in expected]
        whole = torch.full([sum(sizes)], _UNWRITTEN, dtype=self._dtype).to(self._device)
        return whole, whole.split(sizes)


def _seeded(sender: int, receiver: int) -> torch.Generator:
    return torch.Generator().manual_seed(sender << 16 | receiver)


_UNEVEN_GATHER = "all-gather (uneven sizes)"
_COLLECTIVES: dict[str, Callable[[_Cases], _Case]] = {
    "all-gather (list)": _Cases.all_gather,
    "all-gather (into a tensor)": _Cases.all_gather_into_tensor,
    _UNEVEN_GATHER: _Cases.uneven_all_gather,
    "all-reduce": _Cases.all_reduce,
    "reduce-scatter": _Cases.reduce_scatter,
    "broadcast": _Cases.broadcast,
    "all-to-all": _Cases.all_to_all,
    "all-to-all (uneven sizes)": _Cases.uneven_all_to_all,
}


def steps(accelerator: Accelerator) -> list[str]:
    """The names to give to `check_step`, in order."""
    has_own = type(accelerator).check_collectives is not Accelerator.check_collectives
    return [*_COLLECTIVES, *[f"{accelerator.name}'s own collectives"] * has_own]


def check_step(name: str, accelerator: Accelerator) -> tuple[Check, float | None]:
    """This rank's result, and its bandwidth in GB/s. An error is raised, since it leaves the group unusable."""
    if name not in _COLLECTIVES:
        return _check(name, accelerator.check_collectives(), "as expected"), None
    if name == _UNEVEN_GATHER and dist.get_backend() == "gloo":
        return Check(name=name, state="skipped", detail="gloo gathers only tensors of one size"), None

    make, device, problems = _COLLECTIVES[name], accelerator.torch_device, []
    for dtype in DTYPES:
        problems += _wrong_values(make(_Cases(device, dtype)), dtype)
    # A large buffer takes other paths through the library, so it is checked as well as timed.
    size = _TIMED_HOST_BYTES if torch.empty(0, device=device).is_cpu else _TIMED_BYTES
    repeats = max(1, size // (4 * _LENGTH * dist.get_world_size()))
    large = make(_Cases(device, "float32", repeats))
    problems += _wrong_values(large, "float32, with a large buffer")
    moved = sum(part.nbytes for part in large.expected) * (dist.get_world_size() if name == "reduce-scatter" else 1)
    bandwidth = moved / _seconds(large.call, accelerator) / 1e9 if dist.get_world_size() > 1 else None
    return _check(name, problems, f"right in {', '.join(DTYPES)}"), bandwidth


def _wrong_values(case: _Case, kind: str) -> list[str]:
    case.call()
    for part, (received, expected) in enumerate(zip(case.received, case.expected, strict=True)):
        received = received.to(expected.device)
        if len(wrong := (received != expected).nonzero()):
            first, origin = int(wrong[0]), f"from rank {case.senders[part]}" if case.senders else "of the sum"
            return [
                f"in {kind}, {len(wrong)} of {len(expected)} values {origin} are wrong "
                f"(element {first} is {received[first].item():g}, not {expected[first].item():g})"
            ]
    return []


def _seconds(call: Callable[[], object], accelerator: Accelerator) -> float:
    call()  # brings the ranks back in step, after each has compared its values
    accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(_TIMED_CALLS):
        call()
    accelerator.synchronize()
    return (time.perf_counter() - start) / _TIMED_CALLS


def _check(name: str, problems: Sequence[str], otherwise: str) -> Check:
    return Check(name=name, state="failed" if problems else "passed", detail="; ".join(problems) or otherwise)


def main(accelerator: Accelerator) -> int:
    devices = accelerator.detect()
    accelerator.take_device(devices[int(os.environ["LOCAL_RANK"]) if accelerator.visible_devices_variable else 0].id)
    dist.init_process_group(accelerator.collective_backend)
    rank, checks = dist.get_rank(), []
    for name in steps(accelerator):
        check, bandwidth = check_step(name, accelerator)
        checks.append(check.at(socket.gethostname(), rank))
        if rank == 0:
            speed = f", {bandwidth:.3g} GB/s" if bandwidth else ""
            print(f"rank 0: {name}: {check.state}{speed}", flush=True)
    failures = Report(accelerator=accelerator.name, checks=checks).findings("failed")
    print("".join(f"failed: {failure}\n" for failure in failures), end="", flush=True)
    dist.barrier()  # torchrun ends the other ranks as soon as one fails
    dist.destroy_process_group()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(find_accelerator(sys.argv[1])))
