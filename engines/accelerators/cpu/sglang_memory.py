"""What SGLang's memory saver does on a device: tensors keep their addresses, and lose their pages and values."""

import ctypes
import mmap
from typing import Any

import torch

from reprise.engines.accelerators.cpu.sglang_products import forget_packed


def release_pages(_: Any, updater: Any, request: Any) -> None:
    forget_packed()
    runner = updater.tp_worker.model_runner
    cache = getattr(runner.token_to_kv_pool, "full_kv_pool", runner.token_to_kv_pool)  # beside linear attention
    tensors = {"weights": runner.model.parameters(), "kv_cache": [*cache.k_buffer, *cache.v_buffer]}
    for tag in request.tags:
        for tensor in tensors.get(tag, ()):
            _discard(tensor.untyped_storage())


def _discard(storage: torch.UntypedStorage) -> None:
    first = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    whole_pages = (storage.data_ptr() + storage.nbytes() - first) // mmap.PAGESIZE
    if whole_pages > 0:
        size = ctypes.c_size_t(whole_pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), size, mmap.MADV_DONTNEED)
