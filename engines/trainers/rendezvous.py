"""Process groups whose store listens on one address, at a port that nobody else can take first."""

import socket
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d

from reprise.engines.trainers.base import SYNC_GROUP, Rendezvous


def host_store(host: str, size: int, timeout: timedelta) -> tuple[dist.Store, Rendezvous]:
    # Left to itself, TCPStore listens on every interface.
    listener = socket.create_server((host, 0))
    rendezvous = Rendezvous(host, listener.getsockname()[1], size)
    store = dist.TCPStore(
        host,
        rendezvous.port,
        size,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, rendezvous


def reach_store(rendezvous: Rendezvous, timeout: timedelta) -> dist.Store:
    return dist.TCPStore(rendezvous.host, rendezvous.port, rendezvous.size, timeout=timeout)


def join_as_sender(store: dist.Store, size: int, backend: str, timeout: timedelta) -> dist.ProcessGroup:
    """Rank 0 of a group with processes outside this one's world, for which torch has no public call."""
    group, _ = distributed_c10d._new_process_group_helper(
        size, 0, [], dist.Backend(backend), dist.PrefixStore(SYNC_GROUP, store), SYNC_GROUP, timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group
