"""torch process groups whose store listens on one address only, at a port that nobody else can take first."""

import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from reprise.engines.system.transfer import Rendezvous


def host_store(host: str, size: int, backend: str, timeout: timedelta) -> tuple[dist.Store, Rendezvous]:
    # Left to itself, TCPStore listens on every interface.
    listener = socket.create_server((host, 0))
    rendezvous = Rendezvous(host, listener.getsockname()[1], size, backend)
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


def join_world(store: dist.Store | None, rendezvous: Rendezvous, rank: int, timeout: timedelta) -> None:
    """Makes the default process group. Rank 0 gives the store that it hosts, and the others None."""
    store = reach_store(rendezvous, timeout) if store is None else store
    dist.init_process_group(rendezvous.backend, store=store, rank=rank, world_size=rendezvous.size, timeout=timeout)


def join_group(store: dist.Store, rendezvous: Rendezvous, rank: int, timeout: timedelta) -> dist.ProcessGroup:
    """A group with processes outside this one's world, for which torch has no public call."""
    size, name = rendezvous.size, rendezvous.group
    group, _ = distributed_c10d._new_process_group_helper(
        size, rank, [], dist.Backend(rendezvous.backend), dist.PrefixStore(name, store), name, timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def set_timeout_of_all_groups(timeout: timedelta) -> None:
    """For a generator's server, whose own flag reaches neither its gloo groups nor the group for weight sync."""
    new_group = distributed_c10d._new_process_group_helper

    def timed_group(*arguments: Any, **options: Any) -> Any:
        return new_group(*arguments, **{**options, "timeout": timeout})

    # The second is how long the server tries to reach the store of the group for weight sync.
    vars(distributed_c10d).update(_new_process_group_helper=timed_group, default_pg_timeout=timeout)
