"""Sampling for SGLang on a CPU: seeded, and without a random number for each token of the vocabulary."""

import hashlib
import random
from typing import Any

import torch
from torch.nn.functional import pad

_BLOCK = 256


def keep_seeds(info: Any, _: type, batch: Any, *__: Any) -> None:
    """SGLang drops a request's seed unless it runs in a mode that a CPU does not have."""
    seeds = [request.sampling_params.sampling_seed for request in batch.reqs]
    info.sampling_seed = torch.tensor([random.getrandbits(62) if seed is None else seed for seed in seeds])


def from_probabilities(probs: torch.Tensor, sampling_seed: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """A row's choice follows from its seed and position alone.

    It finds a block of the vocabulary, and then a token in it: a running sum over all of them is slower.
    """
    places = zip(sampling_seed.tolist(), positions.tolist(), strict=True)
    uniform = torch.tensor([_uniform(seed, position) for seed, position in places], dtype=torch.float64)
    if missing := -probs.shape[1] % _BLOCK:
        probs = pad(probs, (0, missing))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block = _choose(blocks.sum(dim=2), uniform[:, :1])
    return (block * _BLOCK + _choose(blocks[torch.arange(len(blocks)), block], uniform[:, 1:])).int()


def from_logprobs(logprobs: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """For what top-p and top-k have left."""
    return from_probabilities(logprobs.exp(), seeds, positions).long()[:, None]


def _choose(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=weights.shape[1] - 1)  # weights that are NaN would lead past the end


def _uniform(seed: int, position: int) -> list[float]:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=12).digest()
    return [int.from_bytes(half, "big") / 2**48 for half in (digest[:6], digest[6:])]
