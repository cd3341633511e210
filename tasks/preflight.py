"""The checks that take no time. The command line makes them before it starts anything at all."""

from reprise.artifacts.data.examples import Dataset, read_dataset
from reprise.artifacts.model_files import locate_model
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import find_accelerator
from reprise.engines.images.spec import environment_spec
from reprise.engines.models.layouts import require_batch, require_layout
from reprise.engines.models.shape import ModelShape
from reprise.engines.rl.methods import Method
from reprise.engines.rl.schedules import require_schedule
from reprise.tasks.user_functions import user_functions


def preflight(recipe: Recipe) -> tuple[Dataset, list[Dataset]]:
    """Raises InputError for what cannot work. Gives the training set and the evaluation sets."""
    find_accelerator(recipe.pool.accelerator)
    environment_spec(recipe.pool.accelerator, recipe.image)
    user_functions(Method.of(recipe.algorithm, recipe.rollout))
    require_schedule(recipe.train)
    datasets = read_dataset(recipe.data.train), [read_dataset(source) for source in recipe.eval.sets]
    require_layout(ModelShape.read(locate_model(recipe.model.path, config_only=True)), recipe.train.parallel)
    require_batch(recipe.train, recipe.rollout)
    return datasets
