"""Reads the next weight while this one is written."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from reprise.engines.models.weight_map import Weight


def read_ahead(read: Callable[[Weight], torch.Tensor], weights: Sequence[Weight]) -> Iterator[torch.Tensor]:
    def load(weight: Weight) -> torch.Tensor:
        tensor = read(weight)
        tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()  # a mapped file is read only when it is touched
        return tensor

    with ThreadPoolExecutor(1) as worker:
        pending = [worker.submit(load, weights[0])]
        for following in weights[1:]:
            pending[0].result()
            pending.append(worker.submit(load, following))
            yield pending.pop(0).result()
        yield pending.pop().result()
