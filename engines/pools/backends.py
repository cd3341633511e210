"""The kinds of pool, and what the rest of Reprise asks of a pool without knowing its kind."""

from collections.abc import Callable
from pathlib import Path

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import find_accelerator
from reprise.engines.images.sources import require_useful_mirrors
from reprise.engines.images.spec import spec_of
from reprise.engines.pools.base import Logger, PoolGc, RayPool
from reprise.engines.pools.existing import ExistingPool
from reprise.engines.pools.kuberay.pool import KubeRayPool
from reprise.engines.pools.local import LocalPool

POOLS: dict[str, type[RayPool]] = {each.kind: each for each in (LocalPool, ExistingPool, KubeRayPool)}
"""By their name in `pool.kind`."""


def require_pool_settings(pool: Pool) -> None:
    """Raises InputError for a `pool` section that cannot work. It needs no credentials."""
    accelerator = find_accelerator(pool.accelerator)
    for kind, other in POOLS.items():
        for key in other.own_keys:
            if pool.kind != kind and getattr(pool, key) != Pool.model_fields[key].default:
                raise InputError(
                    f"`pool.{key}` is for a pool of kind `{kind}`, and `pool.kind` is `{pool.kind}`. Change the kind, "
                    f"or remove the key (as an override: pool.{key}=null)."
                )
    if accelerator.visible_devices_variable in pool.environment:
        raise InputError(
            f"`pool.environment` sets {accelerator.visible_devices_variable}, by which Ray gives each process its "
            "devices. Set it where Ray starts instead."
        )
    if pool.network_interface and (twice := sorted(pool.environment.keys() & set(accelerator.interface_variables))):
        raise InputError(f"`pool.network_interface` and `pool.environment` both set {twice[0]}. Remove one.")
    POOLS[pool.kind].require_settings(pool, accelerator)


def require_pool(recipe: Recipe) -> None:
    """Checks the `pool` section, and that this machine has the credentials for it. It asks no server."""
    require_pool_settings(recipe.pool)
    POOLS[recipe.pool.kind].require_credentials(recipe.pool)


def require_reachable(recipe: Recipe, workspace: Path) -> None:
    """Raises InputError if the pool's nodes could not use the workspace, or would not see the model."""
    POOLS[recipe.pool.kind].require_storage(recipe.pool, workspace, recipe.model.path)


def require_buildable(recipe: Recipe) -> None:
    """Raises InputError for an `image` section that cannot work with the pool. It builds nothing."""
    image = recipe.image
    if image.python and not Path(image.python).is_absolute():
        raise InputError(f"`image.python` is {image.python}. Give its whole path on the nodes, starting with /.")
    POOLS[recipe.pool.kind].require_image(image)
    require_useful_mirrors(spec_of(recipe), image)


def provide_environment(recipe: Recipe, images: Path, log: Path, log_info: Callable[[str], None]) -> Environment:
    """The engine environment of the pool. A missing one is built, in the folder `images` or in the registry."""
    require_buildable(recipe)
    return POOLS[recipe.pool.kind].environment(recipe, images, log, log_info)


def open_pool(run: Run, workspace: Path, environment: Environment, logger: Logger) -> RayPool:
    """The pool that the run's recipe asks for. Nothing starts before its `running`."""
    return POOLS[run.record.recipe.pool.kind].for_run(run, workspace, environment, logger)


def release_pools(folder: Path, log_warning: Callable[[str], None], but: str | None = None) -> bool:
    """Releases the pools that a run's folder records, except one of kind `but`. Returns whether any was live."""
    was_live = False
    for kind, pool in POOLS.items():
        try:
            was_live |= kind != but and pool.release(folder)
        except RepriseError as error:
            log_warning(f"the {kind} pool that {folder} records could not be released. {error}")
    return was_live


def collect_pools(workspace: Workspace, named: Pool, is_dry: bool) -> PoolGc:
    """Removes the expired pools of crashed runs. It looks where the runs have been, and where `named` points."""
    runs, problems = workspace.all_runs()
    gc = PoolGc(workspace.root, runs, is_dry, problems)
    POOLS[named.kind].collect_garbage(gc, named)  # first, so that bad settings are refused before anything goes
    for kind, pool in POOLS.items():
        if kind != named.kind:
            pool.collect_garbage(gc, None)
    return gc
