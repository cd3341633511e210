"""Layers of experts: whom a token goes to, and how it gets there when each rank keeps only some of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import linear, pad

from reprise.engines.models.outline import Experts
from reprise.engines.trainers.collectives import all_to_all
from reprise.engines.trainers.routing import Routing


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


def divide(stack: Any, group: dist.ProcessGroup) -> None:
    """Its parameters have no values yet."""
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
