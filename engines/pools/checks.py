# ruff: noqa
from reprise.engines.pools.backends import require_pool, require_pool_settings as require_settings
from reprise.engines.pools.kuberay.pool import require_mounted
from reprise.engines.pools.backends import POOLS


def require_shared_workspace(pool, workspace):
    POOLS[pool.kind].require_storage(pool, workspace, None)
