"""The parallel layouts that are tested, each with the name of a tiny model."""

import pytest

from tests.engines.trainers.batches import FSDP

EVERYTHING = {"recompute": "full", "overlap_gather": True, "offload_optimizer": True, "micro_batch_tokens": 24}
# Every two kinds of parallelism meet once. Tensor with pipeline is in test_families.py, and data with context in
# test_algorithms.py.
PAIRWISE = [
    ("qwen3", {"micro_batch_tokens": 1}),
    ("llama", {"data": 3, "overlap_reduce": False, "share_prompts": False, "micro_batch_tokens": 60}),
    ("moe", {"data": 2, "tensor": 2, "expert": 2}),
    ("moe-raw", {"context": 2, "pipeline": 2, "expert": 2, "micro_batch_tokens": 24}),
    ("qwen2", {"data": 2, "pipeline": 2, **EVERYTHING}),
    ("qwen3", {"tensor": 2, "context": 2, "recompute": "selective"}),
    ("moe", FSDP | {"micro_batch_tokens": 30, "prefetch_layers": 0, "offload_optimizer": True}),
    ("qwen2", FSDP | {"data": 3, "micro_batch_tokens": 24, "recompute": "full", "prefetch_layers": 2}),
    ("qwen3", FSDP | {"context": 2, "micro_batch_tokens": 16, "recompute": "selective", "offload_weights": True}),
    ("moe-raw", FSDP | {"expert": 2, "context": 2, "data": 2}),
]
OTHERS = [
    ("llama", {}),
    ("moe", {}),
    ("moe", {"tensor": 2}),
    ("llama", {"data": 2, **EVERYTHING}),
    ("qwen2", {"tensor": 2, "recompute": "full"}),
    ("qwen2", {"pipeline": 4, "micro_batch_tokens": 24}),
    ("qwen3", {"context": 4, "micro_batch_tokens": 8}),
    ("qwen3", {"tensor": 2, "pipeline": 2, "micro_batch_tokens": 40}),
    ("moe-raw", {"expert": 4}),
    ("moe", {"expert": 2, "data": 4, **EVERYTHING}),
    ("moe", {"data": 2, "tensor": 2, "pipeline": 2, "context": 2, "expert": 4, **EVERYTHING}),
    ("qwen3", FSDP | {"context": 4, "micro_batch_tokens": 8}),
    ("moe-raw", FSDP | {"expert": 4, "micro_batch_tokens": 24}),
    ("moe", FSDP | {"expert": 2, "context": 2, "data": 3, "recompute": "full"}),
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def layouts(quick):
    """All of them, of which only those in `quick` run in CI."""
    return [each if each in quick else slow(*each) for each in PAIRWISE + OTHERS]
