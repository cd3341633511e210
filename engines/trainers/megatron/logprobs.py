"""Log-probabilities and entropy from a vocabulary that is divided among the tensor-parallel ranks."""

from typing import NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 1 << 25


class Scored(NamedTuple):
    logprobs: torch.Tensor
    entropy: torch.Tensor


def score_targets(
    hidden: torch.Tensor, output_weight: torch.Tensor, targets: torch.Tensor, vocabulary: int, temperature: float
) -> Scored:
    """Only one chunk of logits exists at a time: with several, each is computed again for the backward pass."""
    rows = max(1, LOGITS_PER_CHUNK // len(output_weight))
    if len(targets) <= rows:
        return _score(hidden, output_weight, targets, vocabulary, temperature)
    chunks = [
        checkpoint(_score, some_hidden, output_weight, some_targets, vocabulary, temperature, use_reentrant=False)
        for some_hidden, some_targets in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    return Scored(*(torch.cat(column) for column in zip(*chunks, strict=True)))


def _score(
    hidden: torch.Tensor, output_weight: torch.Tensor, targets: torch.Tensor, vocabulary: int, temperature: float
) -> Scored:
    logits = (hidden @ output_weight.T).float() / temperature
    first_padding = max(0, vocabulary - parallel_state.get_tensor_model_parallel_rank() * len(output_weight))
    if first_padding < len(output_weight):
        logits[:, first_padding:] = torch.finfo(logits.dtype).min / 2
    entropy = _entropy(logits)  # first, because Megatron's cross-entropy overwrites the logits
    return Scored(-tensor_parallel.vocab_parallel_cross_entropy(logits, targets), entropy)


@torch.no_grad()
def _entropy(logits: torch.Tensor) -> torch.Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    largest = logits.amax(dim=1, keepdim=True)
    torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX, group)
    shifted = logits - largest
    exponentials = shifted.exp()
    sums = torch.stack([exponentials.sum(dim=1), exponentials.mul_(shifted).sum(dim=1)])
    torch.distributed.all_reduce(sums, group=group)
    return sums[0].log() - sums[1] / sums[0]
