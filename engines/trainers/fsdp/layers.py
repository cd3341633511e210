"""Makes attention, recurrent and expert layers work on a packed row, of which this rank may have a part."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint

from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.architecture import Experts
from reprise.engines.trainers.ops.attention import SegmentAttention, Segments
from reprise.engines.trainers.ops.collectives import all_to_all
from reprise.engines.trainers.worker.forward_backward import Routing


class PackedLayers:
    """Replaces the layers in which tokens meet, so that the sequences of a packed row stay apart."""

    segments: Segments
    """Those of the row that is being computed."""

    def __init__(self, accelerator: Accelerator, context: dist.ProcessGroup, recomputes: bool) -> None:
        self._accelerator = accelerator
        self._context = context
        self._recomputes = recomputes
        self._attention: dict[torch.nn.Module, SegmentAttention] = {}

    def attend(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        scaling: float,
        **__: Any,
    ) -> tuple[torch.Tensor, None]:
        """For transformers' AttentionInterface, whose inputs are shaped [1, heads, tokens, width]."""
        if layer not in self._attention:
            self._attention[layer] = SegmentAttention(self._accelerator, scaling)
        attend = recomputed(self._attention[layer]) if self._recomputes else self._attention[layer]
        q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
        return attend(q, k, v, self.segments, self._context)[None], None

    def separately(self, forward: Callable[..., torch.Tensor], hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        """For a layer whose state must start anew for each sequence. Each context rank computes the whole row."""
        ranks, lengths = self._context.size(), list[int]()
        for length, prefix in zip(self.segments.lengths, self.segments.prefixes, strict=True):
            lengths.append(length if prefix is None else lengths.pop() + length)  # no prompt is shared
        if ranks > 1:
            hidden_states = all_to_all(self._context, hidden_states.expand(ranks, -1, -1)).flatten(0, 1)[None]
        forward = recomputed(forward) if self._recomputes else forward
        output = torch.cat([forward(each) for each in hidden_states.split(lengths, dim=1)], dim=1)
        return output.chunk(ranks, dim=1)[self._context.rank()]


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Gradient checkpointing. transformers would do it only in training mode, which also turns dropout on."""
    return partial(checkpoint, forward, use_reentrant=False)


def stacks_of(model: torch.nn.Module) -> list[Any]:
    """The modules of transformers' interface for experts. Each of their parameters has a row for each expert."""
    return [each for each in model.modules() if hasattr(each, "is_concatenated") and hasattr(each, "num_experts")]


def connect_router(layer: Any, number: int, routing: Routing, experts: Experts) -> None:
    def before_experts(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        states, choices, weights = inputs
        if (replayed := routing.replayed_in(number)) is not None:
            shares = linear(states, layer.mlp.gate.weight).softmax(dim=1, dtype=torch.float32).gather(1, replayed)
            shares = shares / shares.sum(dim=1, keepdim=True) if experts.renormalised else shares
            choices, weights = replayed, shares.to(weights.dtype)
        routing.count(number, choices.flatten().bincount(minlength=experts.count))
        return states, choices, weights

    for stack in stacks_of(layer):
        stack.register_forward_pre_hook(before_experts)


def shard_experts(stack: Any, group: dist.ProcessGroup) -> None:
    """Expert parallelism: keeps only this rank's experts. Their parameters must have no values yet."""
    stack.num_experts //= group.size()
    for name, parameter in list(stack.named_parameters()):
        own = parameter.new_empty(stack.num_experts, *parameter.shape[1:])
        setattr(stack, name, torch.nn.Parameter(own, parameter.requires_grad))
    stack.forward = partial(_across_ranks, stack.forward, stack.num_experts, group)


def _across_ranks(
    forward: Callable[..., torch.Tensor],
    own_experts: int,
    group: dist.ProcessGroup,
    states: torch.Tensor,
    choices: torch.Tensor,
    weights: torch.Tensor,
    **_: Any,
) -> torch.Tensor:
    experts, order = choices.flatten().sort(stable=True)
    sending = experts.bincount(minlength=own_experts * group.size())
    arriving = all_to_all(group, sending)
    sent, received = (counts.view(group.size(), -1).sum(dim=1).tolist() for counts in (sending, arriving))
    arrived = all_to_all(group, states[order // choices.shape[1]], sent, received)
    wanted = torch.arange(own_experts, device=states.device).repeat(group.size()).repeat_interleave(arriving)
    # With one more row, a rank that gets no token still has gradients to reduce with the others.
    results = forward(pad(arrived, (0, 0, 0, 1)), pad(wanted, (0, 1))[:, None], weights.new_ones(len(wanted) + 1, 1))
    returned = all_to_all(group, results[:-1], received, sent)[order.argsort()]
    return (returned.view(*choices.shape, -1) * weights[..., None]).sum(dim=1).to(states.dtype)
