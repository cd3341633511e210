"""SGLang's matrix products, small layers, sampling and memory saver on a CPU."""

import ctypes
import functools
import hashlib
import mmap
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

_FEW_ROWS = range(3, 257)
_TYPICAL_ROWS = 32
_SIGNS = torch.tensor([[-1.0], [1.0]], dtype=torch.bfloat16)
_BLOCK = 256
_packed: dict[torch.Tensor, torch.Tensor] = {}


def forget_packed(*_: Any, **__: Any) -> None:
    """Whatever changes or releases the weights must call this first."""
    _packed.clear()


def fill_weights(model: torch.nn.Module, *_: Any, **__: Any) -> None:
    """For a server that waits for its first sync. SGLang's random values take seconds."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.fill_(1e-3)


def linear(
    original: Callable[..., torch.Tensor], method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Keeps the weight packed in oneDNN's layout. With few rows, a plain product spends much of its time on packing."""
    return _product(x, layer.weight, bias) if _is_worth_packing(x, layer.weight) else original(method, layer, x, bias)


def logits(
    original: Callable[..., torch.Tensor], processor: Any, x: torch.Tensor, head: Any, *bias: Any
) -> torch.Tensor:
    if hasattr(head, "apply_lora") or processor.use_fp32_lm_head or not _is_worth_packing(x, head.weight):
        return original(processor, x, head, *bias)
    return _product(x, head.weight, None)


@functools.cache
def _packable() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return set()
    return {torch.float32, torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {torch.float32}


def _is_worth_packing(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return x.dim() == 2 and len(x) in _FEW_ROWS and x.dtype == weight.dtype and x.dtype in _packable()


def _product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if (packed := _packed.get(weight)) is None:
        packed = _packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.data, _TYPICAL_ROWS)
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def rotate(
    original: Callable[..., Any],
    rope: Any,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    *more: Any,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotary embedding in fewer calls to torch. While decoding, a call costs more than its arithmetic."""
    is_plain = rope.is_neox_style and rope.rotary_dim == rope.head_size and positions.dim() == 1
    if not is_plain or any(each is not None for each in (*more, *options.values())):
        return original(rope, positions, query, key, *more, **options)
    halves = len(positions), -1, 2, rope.head_size // 2
    cos, sin = rope.cos_sin_cache.index_select(0, positions).to(query.dtype).view(halves).chunk(2, dim=2)
    sin, q, k = sin * _SIGNS, query.view(halves), key.view(halves)
    return (q * cos).addcmul_(q.flip(2), sin).view(query.shape), (k * cos).addcmul_(k.flip(2), sin).view(key.shape)


def store_in_cache(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    key_cache.index_copy_(0, slots, keys)
    value_cache.index_copy_(0, slots, values)


def keep_seeds(info: Any, _: type, batch: Any, *__: Any) -> None:
    """SGLang drops a request's seed unless it runs in a mode that a CPU does not have."""
    seeds = [request.sampling_params.sampling_seed for request in batch.reqs]
    info.sampling_seed = torch.tensor([random.getrandbits(62) if seed is None else seed for seed in seeds])


def from_probabilities(probs: torch.Tensor, sampling_seed: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Samples each row's token from its seed and position alone, with two random numbers.

    It picks a block of the vocabulary, and then a token in it: a running sum over all of them is slower.
    """
    places = zip(sampling_seed.tolist(), positions.tolist(), strict=True)
    uniform = torch.tensor([_uniform(seed, position) for seed, position in places], dtype=torch.float64)
    if missing := -probs.shape[1] % _BLOCK:
        probs = pad(probs, (0, missing))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block = _choose(blocks.sum(dim=2), uniform[:, :1])
    return (block * _BLOCK + _choose(blocks[torch.arange(len(blocks)), block], uniform[:, 1:])).int()


def from_likeliest(
    probs: torch.Tensor,
    top_ks: torch.Tensor,
    top_ps: torch.Tensor,
    _min_ps: torch.Tensor,
    _has_min_p: bool,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    **_: Any,
) -> torch.Tensor:
    """The same with top-k and top-p, of which greedy decoding is a case.

    SGLang would sort every row if one needs it. That is slow, and changes which token a seed gives in the others.
    """
    kept, vocabulary = probs.clone(), probs.shape[1]
    for row, (top_k, top_p) in enumerate(zip(top_ks.tolist(), top_ps.tolist(), strict=True)):
        if top_k < vocabulary or top_p < 1:
            likeliest, tokens = probs[row].topk(min(top_k, vocabulary))
            kept[row].zero_()[tokens] = likeliest * (likeliest.cumsum(0) - likeliest <= top_p)
    return from_probabilities(kept, seeds, positions)


def _choose(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=weights.shape[1] - 1)  # weights that are NaN would lead past the end


def _uniform(seed: int, position: int) -> list[float]:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=12).digest()
    return [int.from_bytes(half, "big") / 2**48 for half in (digest[:6], digest[6:])]


def release_pages(_: Any, updater: Any, request: Any) -> None:
    """What SGLang's memory saver does on a device: tensors keep their addresses, and lose their pages and values."""
    forget_packed()
    runner = updater.tp_worker.model_runner
    cache = getattr(runner.token_to_kv_pool, "full_kv_pool", runner.token_to_kv_pool)  # beside linear attention
    tensors = {"weights": runner.model.parameters(), "kv_cache": [*cache.k_buffer, *cache.v_buffer]}
    for tag in request.tags:
        for tensor in tensors.get(tag, ()):
            _discard(tensor.untyped_storage())
    ctypes.CDLL(None).malloc_trim(0)


def _discard(storage: torch.UntypedStorage) -> None:
    first = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    whole_pages = (storage.data_ptr() + storage.nbytes() - first) // mmap.PAGESIZE
    if whole_pages > 0:
        size = ctypes.c_size_t(whole_pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), size, mmap.MADV_DONTNEED)
