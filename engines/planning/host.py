"""Whether a recipe could run on this machine's processors alone, whatever pool it names."""

from pathlib import Path

from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.accelerators import host_accelerator
from reprise.engines.planning.census import UncountableError
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan


def fits_on_host(recipe: Recipe, memory: int, prompt_tokens: int | None = None) -> bool | None:
    """In so many bytes, with all roles and processes. None if the model cannot be counted.

    `prompt_tokens` is the longest prompt's length, if that is known. A layout that cannot work raises InputError.
    """
    here = [f"pool.accelerator={host_accelerator().name}", "pool.device=null", "pool.kind=local"]
    try:
        job = Job.of(override_recipe(recipe, here, Path.cwd()), prompt_tokens=prompt_tokens)
    except UncountableError:
        return None
    return Plan(job).fullest.needed <= memory
