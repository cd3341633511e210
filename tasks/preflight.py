"""The checks that take no time. The command line makes them before it starts anything at all."""

from importlib.util import find_spec
from pathlib import Path

from reprise.artifacts.data.datasets import read_dataset
from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import locate_model
from reprise.artifacts.recipe.layers import OTHERS
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import accelerator_names, find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.generators.backends import GENERATORS
from reprise.engines.generators.sglang.release import require_config
from reprise.engines.generators.vllm.release import require_architecture
from reprise.engines.images.choice import require_buildable
from reprise.engines.images.spec import spec_of
from reprise.engines.models.layouts import require_batch, require_replicas, require_scorer
from reprise.engines.models.shape import ModelShape, read_outline
from reprise.engines.pools.checks import require_pool
from reprise.engines.rl.methods import Method
from reprise.engines.rl.placement import Devices, require_useful_scorers
from reprise.engines.rl.schedules import require_schedule
from reprise.engines.trainers.megatron.raw import raw_settings
from reprise.engines.trainers.support import (
    outline_for,
    require_ranks,
    require_replay,
    require_settings,
    require_transformers,
)
from reprise.tasks.user_functions import UserFunctions

# Of each data source. The check stage reads them all.
_ROWS_TRIED = 10_000


def preflight(recipe: Recipe, *, trains: bool = True) -> None:
    """Raises InputError for what cannot work. A run that only evaluates needs no training data."""
    accelerator = find_accelerator(recipe.pool.accelerator)
    for name in recipe.accelerators.keys() - {OTHERS, *accelerator_names()}:
        raise InputError(f"`accelerators.{name}` names no accelerator. Use one of: {', '.join(accelerator_names())}.")
    require_pool(recipe)
    if recipe.pool.kind == "local":
        _require_devices(recipe, accelerator)
    if trains and recipe.rollout.sync == "broadcast":
        accelerator.sync_backend(recipe.placement.colocate)
    require_buildable(recipe)
    if recipe.eval.lm_eval and not find_spec("lm_eval"):
        raise InputError('`eval.lm_eval` needs lm-evaluation-harness. Install Reprise as "reprise[lm-eval]".')
    UserFunctions(recipe)
    require_useful_scorers(recipe.placement, Method.of(recipe.algorithm, recipe.rollout), recipe.train.updates_per_step)
    if 2 * recipe.recovery.generator_seconds(recipe.pool.timeout_seconds) > recipe.pool.timeout_seconds:
        raise InputError(
            "`recovery.generator_timeout_seconds` leaves no time to replace a frozen replica before a batch's "
            "deadline. Lower it to half of `pool.timeout_seconds`, or raise that."
        )
    require_schedule(recipe.train)
    for source in (*(recipe.data.sources if trains else ()), *recipe.eval.sets):
        start = read_dataset(source.model_copy(update={"limit": min(source.limit or _ROWS_TRIED, _ROWS_TRIED)}))
        if start.broken and recipe.data.broken_rows == "refuse":
            raise InputError(f"{start.first_broken[0]} To leave such rows out, set data.broken_rows=drop.")
    folder = locate_model(recipe.model.path, config_only=True)
    _require_layouts(recipe, folder, accelerator, trains)
    versions = spec_of(recipe).versions
    GENERATORS[recipe.rollout.backend].require(versions[recipe.rollout.backend], recipe)
    if recipe.rollout.backend == "sglang":
        require_config(folder)
    else:
        require_architecture(versions["vllm"], folder)
    if trains and "transformers" in versions:
        require_transformers(recipe.train, versions["transformers"])


def _require_layouts(recipe: Recipe, folder: Path, accelerator: Accelerator, trains: bool) -> None:
    train = recipe.train
    model = reference = outline_for(train, folder) if trains else read_outline(folder)
    require_settings(train)
    require_replay(train, model)
    require_ranks(train, model, train.parallel)
    if trains:
        require_batch(train, recipe.rollout)
    require_replicas(model, recipe.rollout)
    if trains and recipe.algorithm.teacher.path:
        reference = outline_for(train, locate_model(recipe.algorithm.teacher.path, config_only=True))
        try:
            if not recipe.placement.reference.devices:
                require_ranks(train, reference, train.parallel)
        except InputError as error:
            raise InputError(f"For the teacher: {error} Or give it devices, with `placement.reference`.") from None
    for key, scored in (("reference", reference), ("old_policy", model)):
        require_scorer(scorer := getattr(recipe.placement, key), f"placement.{key}")
        if scorer.devices:
            require_ranks(train, scored, scorer.layout, f"placement.{key}.")
    Devices.of(recipe).require_room_for(recipe.rollout.replicas)
    precision = accelerator.fastest_precision() if recipe.model.precision == "auto" else recipe.model.precision
    if recipe.rollout.backend == "vllm":
        accelerator.require_for_vllm(recipe, bool(model.linear), precision)
    if train.backend == "megatron" and isinstance(model, ModelShape):
        raw_settings(train, accelerator, model, precision)


def _require_devices(recipe: Recipe, accelerator: Accelerator) -> None:
    """The doctor would tell too, but only after an image had been built for other devices."""
    pool = recipe.pool
    needed = accelerator.local_devices(Devices.of(recipe).per_node * pool.nodes)
    for device in accelerator.detect()[:needed]:
        if device.model and accelerator.model(device.model).spec != accelerator.model(pool.device).spec:
            raise InputError(
                f"Device {device.id} is a {device.name}, which needs other engines than `pool.device` picks. "
                f"Set pool.device={device.model}."
            )
