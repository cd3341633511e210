"""What each pinned release of vLLM takes. benchmarks/vllm_releases.py writes the tables."""

from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.generators.flags import FlagTable, find_table
from reprise.engines.generators.raw import read_raw
from reprise.engines.generators.vllm.reserved import VLLM
from reprise.engines.generators.vllm.server import OWN_VARIABLES

TABLES = Path(__file__).parent / "releases"
_HOTTEST = 2


def require_vllm(release: str, recipe: Recipe) -> None:
    """Raises InputError for what the recipe asks and this release cannot do."""
    read_raw(recipe.rollout.raw, find_table(FlagTable, TABLES, VLLM.title, release).flags, VLLM, release)
    temperatures = {"rollout.temperature": recipe.rollout.temperature}
    temperatures |= {
        f"eval.sets.{index}.temperature": each.temperature or 0 for index, each in enumerate(recipe.eval.sets)
    }
    for key in (key for key, value in temperatures.items() if value > _HOTTEST):
        raise InputError(f"`{key}` is above {_HOTTEST}, which vLLM refuses. Lower it, or set rollout.backend=sglang.")
    if name := next((name for name in OWN_VARIABLES if name in recipe.pool.environment), None):
        raise InputError(f"`pool.environment` sets {name}, which Reprise needs to set itself. Remove it.")
