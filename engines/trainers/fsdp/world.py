"""Divides the default process group as a layout says. Every rank has a shard of every weight that it uses."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from reprise.engines.accelerators import find_accelerator
from reprise.engines.trainers.base import TrainerSettings


@dataclass(frozen=True)
class World:
    device: torch.device
    all_ranks: DeviceMesh
    context: dist.ProcessGroup
    """The ranks that share this one's rows."""
    experts: DeviceMesh
    """Along `divided` lie the ranks with different experts, and along `sharded` those with the same."""


def init_parallel(settings: TrainerSettings) -> World:
    layout, kind = settings.train.parallel, find_accelerator(settings.accelerator).torch_device
    ranks = torch.arange(layout.ranks)

    def own_group(rows: torch.Tensor) -> dist.ProcessGroup:
        """A mesh would make its groups with torch's own timeout."""
        return dist.new_subgroups_by_enumeration(rows.tolist(), timedelta(seconds=settings.timeout_seconds))[0]

    # Neighbours trade tokens, since those are the likeliest to share a node.
    by_experts = ranks.view(-1, layout.expert).T
    groups, names = [own_group(by_experts.T), own_group(by_experts)], ("divided", "sharded")
    return World(
        device=torch.device(kind),
        all_ranks=DeviceMesh.from_group(dist.group.WORLD, kind),
        context=own_group(ranks.view(-1, layout.context)),
        experts=DeviceMesh.from_group(groups, kind, by_experts, mesh_dim_names=names),
    )
