"""Log-probabilities and entropy from a vocabulary that may be divided among tensor-parallel ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint


def score_targets(
    hidden: torch.Tensor,
    output_weight: torch.Tensor,
    targets: torch.Tensor,
    vocabulary: int,
    temperature: float,
    logits_per_chunk: int,
    group: dist.ProcessGroup | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Only one chunk of logits exists at a time: all but the last are computed again for the backward pass."""

    def score(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _FromLogits.apply(hidden @ weight.T, targets, vocabulary, temperature, group)

    rows = max(1, logits_per_chunk // len(output_weight))
    whole, rest = divmod(len(targets), rows)
    sizes = [rest] * bool(rest or not whole) + [rows] * whole
    *earlier, last = zip(hidden.split(sizes), [output_weight] * len(sizes), targets.split(sizes), strict=True)
    chunks = [*(checkpoint(score, *each, use_reentrant=False) for each in earlier), score(*last)]
    logprobs, entropy = zip(*chunks, strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def score_logits(logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
    return _FromLogits.apply(logits, targets, logits.shape[1], temperature, None)


class _FromLogits(torch.autograd.Function):
    """Keeps one tensor of the logits' size, where autograd would keep four."""

    @staticmethod
    def forward(
        context: Any,
        logits: torch.Tensor,
        targets: torch.Tensor,
        vocabulary: int,
        temperature: float,
        group: dist.ProcessGroup | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        width = logits.shape[1]
        first = group.rank() * width if group else 0
        is_own = (targets >= first) & (targets < first + width)
        columns = (targets - first).clamp(0, width - 1)[:, None]

        shifted = logits.to(torch.float32, copy=True).div_(temperature)
        shifted[:, max(0, vocabulary - first) :] = torch.finfo(torch.float32).min / 2  # the padding
        largest = shifted.amax(dim=1, keepdim=True)
        if group:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        exponentials = shifted.sub_(largest).exp()
        chosen = shifted.gather(1, columns)[:, 0] * is_own
        sums = torch.stack([chosen, exponentials.sum(dim=1), exponentials.mul_(shifted).sum(dim=1)])
        if group:
            dist.all_reduce(sums, group=group)
        chosen, total, weighted = sums
        entropy = total.log() - weighted / total

        context.save_for_backward(shifted.sub_(total.log()[:, None]), entropy, columns, is_own)
        context.temperature = temperature
        context.set_materialize_grads(False)
        return chosen - total.log(), entropy

    @staticmethod
    def backward(
        context: Any, by_logprob: torch.Tensor | None, by_entropy: torch.Tensor | None
    ) -> tuple[torch.Tensor, None, None, None, None]:
        all_logprobs, entropy, columns, is_own = context.saved_tensors
        by_logprob = torch.zeros_like(entropy) if by_logprob is None else by_logprob / context.temperature
        probabilities = all_logprobs.exp()
        if by_entropy is None:
            gradient = probabilities.mul_(-by_logprob[:, None])
        else:
            gradient = (all_logprobs + entropy[:, None]).mul_(probabilities)
            gradient.mul_(by_entropy[:, None] / -context.temperature).addcmul_(probabilities, -by_logprob[:, None])
        return gradient.scatter_add_(1, columns, (by_logprob * is_own)[:, None]), None, None, None, None
