"""The quick checks of a recipe. The command line makes them before it starts any server."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.chat_template import read_chat_template
from reprise.artifacts.files.model_files import locate_description, locate_model
from reprise.artifacts.recipe.layers import OTHERS
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT
from reprise.engines.accelerators import accelerator_names, find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.images.spec import spec_of
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.models.config import read_model_config
from reprise.engines.planning.job import in_phase
from reprise.engines.planning.rules import require_layouts
from reprise.engines.pools.backends import require_buildable, require_pool, require_pool_settings
from reprise.engines.pools.placement import Devices, require_useful_ref_workers
from reprise.engines.rewards.registry import built_in
from reprise.engines.rl.methods import Method
from reprise.engines.rl.schedules import require_schedule
from reprise.engines.trainers.backends import TRAINERS
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.checks.data import gold_needed

# For each data source. The check stage reads all rows.
_ROWS_TRIED = 10_000


def preflight(recipe: Recipe, *, trains: bool = True, rehearsing: bool = False) -> None:
    """Raises InputError for what cannot work. A run that only evaluates needs no training data.

    When `rehearsing`, it needs no weights, and none of the pool's devices or credentials.
    """
    if recipe.model.chat_template:
        read_chat_template(recipe.model.chat_template)
    phases = list(recipe.each_phase().values())
    for name, phase in recipe.each_phase().items():
        with in_phase(name):
            _check_phase(phase, phases, trains, rehearsing)
    if len({spec_of(phase).digest for phase in recipe.each_phase().values()}) > 1:
        raise InputError(
            "The phases need different engine environments, and a run has one. "
            "Set `train.backend` and `rollout.backend` at the top of the recipe."
        )


def _check_phase(recipe: Recipe, phases: Sequence[Recipe], trains: bool, rehearsing: bool) -> None:
    """`phases` are all of the run's. The evaluation is graded by the last one's reward."""
    accelerator = find_accelerator(recipe.pool.accelerator)
    for name in recipe.accelerators.keys() - {OTHERS, *accelerator_names()}:
        raise InputError(f"`accelerators.{name}` names no accelerator. Use one of: {', '.join(accelerator_names())}.")
    if rehearsing:
        require_pool_settings(recipe.pool)
    else:
        require_pool(recipe)
    if recipe.pool.is_local and not rehearsing:
        _require_devices(recipe, accelerator)
        for part in recipe.reward.all_parts.values():
            if part.name == "code" and not part.url:
                built_in(part.name)(part).load()  # refuses a machine without a sandbox
    syncs = trains and not recipe.algorithm.is_supervised
    if syncs and recipe.placement.colocate and recipe.rollout.sync == "broadcast":
        accelerator.require_ipc()
    if not (rehearsing and recipe.pool.is_local and recipe.image.python):  # that is a program of its host
        require_buildable(recipe)
    if recipe.eval.lm_eval and not find_spec("lm_eval"):
        raise InputError('`eval.lm_eval` needs lm-evaluation-harness. Install Reprise as "reprise[lm-eval]".')
    UserFunctions(recipe)
    require_useful_ref_workers(
        recipe.placement, Method.of(recipe.algorithm, recipe.rollout), recipe.train.updates_per_step
    )
    if 2 * recipe.recovery.generator_seconds(recipe.pool.timeout_seconds) > recipe.pool.timeout_seconds:
        raise InputError(
            "`recovery.generator_timeout_seconds` leaves no time to replace a frozen replica before a batch's "
            "deadline. Lower it to half of `pool.timeout_seconds`, or raise that."
        )
    require_schedule(recipe.with_steps(rows=NO_STEP_LIMIT).train)  # epochs are counted once the rows are
    for source in recipe.sources if trains else recipe.eval.sets:
        is_evaluated = source in recipe.eval.sets
        start = read_dataset(
            source,
            first=_ROWS_TRIED,
            supervised=recipe.algorithm.is_supervised and not is_evaluated,
            needs_gold=gold_needed((phases[-1] if is_evaluated else recipe).reward, phases),
        )
        action, outcome = recipe.data.on_broken_rows(source)
        if start.broken and action == "refuse":
            raise InputError(f"{start.first_broken[0]} {outcome}")
    locate: Callable[[str], Path] = locate_description if rehearsing else partial(locate_model, config_only=True)
    folder, trainer = locate(recipe.model.path), TRAINERS[recipe.train.backend]
    model = reference = trainer.read_model(folder) if trains else read_model_config(folder)
    if trains and recipe.algorithm.teacher.path:
        reference = trainer.read_model(locate(recipe.algorithm.teacher.path))
    require_layouts(recipe, model, reference, accelerator, trains)
    versions = spec_of(recipe).versions
    generator, release = GENERATORS[recipe.rollout.backend], versions[recipe.rollout.backend]
    generator.require(release, recipe)
    generator.require_model(release, folder)
    if trains and "transformers" in versions:
        trainer.require_transformers(versions["transformers"])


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
