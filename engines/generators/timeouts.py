"""One timeout for all process groups of a server."""

from datetime import timedelta
from typing import Any


def time_every_group(timeout: timedelta) -> None:
    """An engine's own flag reaches neither its gloo groups, which may wait for hours, nor the group for updates."""
    from torch.distributed import distributed_c10d

    new_group = distributed_c10d._new_process_group_helper

    def timed_group(*arguments: Any, **options: Any) -> Any:
        return new_group(*arguments, **{**options, "timeout": timeout})

    # The second is how long the server tries to reach the store of the group for updates.
    vars(distributed_c10d).update(_new_process_group_helper=timed_group, default_pg_timeout=timeout)
