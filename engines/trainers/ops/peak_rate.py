"""Measures a device's peak FLOPs in matrix products. MFU is reported as a share of that."""

import time

import torch

from reprise.engines.accelerators.base import Accelerator

_SIZES = (512, 1024, 2048, 4096, 8192)
_SHORTEST_TRIAL_SECONDS = 0.02


def peak_rate(accelerator: Accelerator, dtype: torch.dtype, seconds: float = 0.5) -> float:
    """In operations a second. Sizes grow until one product takes too long to be repeated within about `seconds`."""
    best, share = 0.0, seconds / 3
    with accelerator.whole_device():
        for size in _SIZES:
            # With a generator of its own, so that a run's random numbers stay as they are.
            block = torch.randn(_SIZES[0], _SIZES[0], generator=torch.Generator().manual_seed(0))
            factor = block.to(accelerator.torch_device, dtype).repeat(size // len(block), size // len(block))
            once = _fastest_product(accelerator, factor, share)
            best = max(best, 2 * size**3 / once)
            if 8 * once > share:
                break
    return best


def _fastest_product(accelerator: Accelerator, factor: torch.Tensor, seconds: float) -> float:
    product, times, repeats = torch.mm(factor, factor.T), list[float](), 1
    accelerator.synchronize()
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        for _ in range(repeats):
            torch.mm(factor, factor.T, out=product)
        accelerator.synchronize()
        spent = time.perf_counter() - start
        times.append(spent / repeats)
        repeats *= 2 if spent < _SHORTEST_TRIAL_SECONDS else 1
    return min(times)
