"""What each pinned release of vLLM takes. benchmarks/vllm_releases.py writes the tables."""

from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import read_json
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.generators.flags import FlagTable, find_table, number_of
from reprise.engines.generators.raw import read_raw
from reprise.engines.generators.vllm.reserved import VLLM
from reprise.engines.generators.vllm.server import OWN_VARIABLES

TABLES = Path(__file__).parent / "releases"
_HOTTEST = 2
_WITHOUT_A_TOWER = ("qwen3_5_text", "qwen3_5_moe_text")


def require_vllm(release: str, recipe: Recipe) -> None:
    """Raises InputError for what the recipe asks and this release cannot do."""
    read_raw(recipe.rollout.raw, find_table(FlagTable, TABLES, VLLM.title, release).flags, VLLM, release)
    temperatures = {"rollout.temperature": recipe.rollout.temperature}
    temperatures |= {
        f"eval.sets.{index}.temperature": each.temperature or 0 for index, each in enumerate(recipe.eval.sets)
    }
    for key in (key for key, value in temperatures.items() if value > _HOTTEST):
        raise InputError(f"`{key}` is above {_HOTTEST}, the most for vLLM. Lower it, or set rollout.backend=sglang.")
    if name := next((name for name in OWN_VARIABLES if name in recipe.pool.environment), None):
        raise InputError(f"`pool.environment` sets {name}, which Reprise needs to set itself. Remove it.")


def require_architecture(release: str, model: Path) -> None:
    if read_json(model / "config.json").get("model_type") in _WITHOUT_A_TOWER and number_of(release) < (0, 29):
        raise InputError(
            f"vLLM {release} has Qwen3.5 only with its vision tower, and {model} has none. "
            "Use the model as it is published, or set rollout.backend=sglang."
        )
