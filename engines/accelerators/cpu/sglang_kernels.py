"""Torch replacements for the parts of SGLang that are slow or missing on a CPU.

None keeps a copy of a weight, since a copy would go stale at the next update.
"""

import hashlib
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

_FEW_ROWS = range(5, 65)


def plan_decode(_: None, backend: Any, batch: Any) -> None:
    """Finds every request's cache slots once for a step, rather than in each layer."""
    if batch.forward_mode.is_decode():
        longest = int(batch.seq_lens.max())
        visible = torch.arange(longest) < batch.seq_lens[:, None]
        slots = backend.req_to_token_pool.req_to_token[batch.req_pool_indices, :longest]
        # Padding repeats a request's own first slot: an unused one may hold NaN, which no mask hides.
        backend.decode_plan = torch.where(visible, slots, slots[:, :1]).flatten(), visible[:, None, None, :]


def batched_decode(
    original: Callable[..., torch.Tensor],
    backend: Any,
    query: torch.Tensor,
    output: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *batch: Any,
    **options: Any,
) -> torch.Tensor:
    """One padded attention call, in place of a loop over the requests."""
    if options["is_cross_attn"] or options["sliding_window_size"] is not None:
        return original(backend, query, output, keys, values, *batch, **options)
    slots, visible = backend.decode_plan
    requests, kv_heads = len(query), keys.shape[1]

    def gather(cache: torch.Tensor) -> torch.Tensor:
        return cache.index_select(0, slots).unflatten(0, (requests, -1)).transpose(1, 2)

    # The query heads that share a key head take the place of query positions.
    grouped = query.unflatten(1, (kv_heads, -1))
    attended = scaled_dot_product_attention(grouped, gather(keys), gather(values), visible, scale=options["scaling"])
    return output.copy_(attended.flatten(1, 2))


def linear(
    original: Callable[..., torch.Tensor], method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """With few rows, BLAS is faster when the weight is the left factor."""
    if bias is None and x.dim() == 2 and x.dtype == torch.float32 and len(x) in _FEW_ROWS:
        return (layer.weight @ x.T).T.contiguous()
    return original(method, layer, x, bias)


def keep_seeds(info: Any, _: type, batch: Any, *__: Any) -> None:
    """SGLang drops a request's seed unless it runs in a mode that a CPU does not have."""
    seeds = [request.sampling_params.sampling_seed for request in batch.reqs]
    info.sampling_seed = torch.tensor([random.getrandbits(62) if seed is None else seed for seed in seeds])


def seeded_choice(logprobs: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Samples each row with one uniform number, which follows from its seed and position alone."""
    uniform = [_uniform(seed, position) for seed, position in zip(seeds.tolist(), positions.tolist(), strict=True)]
    cumulative = logprobs.exp().cumsum(dim=1, dtype=torch.float64)
    targets = torch.tensor(uniform, dtype=torch.float64)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True).clamp_(max=logprobs.shape[1] - 1)


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48
