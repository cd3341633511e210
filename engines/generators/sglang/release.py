"""What each pinned release of SGLang takes and cannot do. benchmarks/sglang_releases.py writes the tables."""

from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.model_files import locate_model, read_json
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.generators.flags import FlagTable, find_table, number_of
from reprise.engines.generators.raw import read_raw
from reprise.engines.generators.sglang.raw import require_ranks
from reprise.engines.generators.sglang.reserved import SGLANG
from reprise.engines.generators.sglang.server import OTHER_SERVERS
from reprise.engines.models.shape import read_outline

TABLES = Path(__file__).parent / "releases"
_KEEPS_TOKENS_BESIDE_IMAGES = "0.5.21"
_OWN_VARIABLES = (
    "SGLANG_HOST_IP",
    "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE",
    "SGLANG_RETURN_ORIGINAL_LOGPROB",
    *OTHER_SERVERS,
)


class Release(FlagTable):
    transposes_experts_on: tuple[str, ...]
    """Accelerators on which it reshapes the experts at the start, so that no later weights fit them."""


def find_release(release: str) -> Release:
    return find_table(Release, TABLES, SGLANG.title, release)


def require_sglang(release: str, recipe: Recipe) -> None:
    """Raises InputError for what the recipe asks and this release cannot do."""
    found, accelerator = find_release(release), recipe.pool.accelerator
    require_ranks(read_raw(recipe.rollout.raw, found.flags, SGLANG, release), recipe.rollout.tensor)
    if name := next((name for name in _OWN_VARIABLES if name in recipe.pool.environment), None):
        raise InputError(f"`pool.environment` sets {name}, which Reprise needs to set itself. Remove it.")
    if accelerator in found.transposes_experts_on and _has_experts(recipe.model.path):
        raise InputError(
            f"On `{accelerator}`, SGLang {release} cannot update the weights of a model with experts. "
            "Use a dense model, or a `pool.device` or an image with SGLang 0.5.15 or later."
        )


def require_config(model: Path) -> None:
    config = model / "config.json"
    text = read_json(config).get("text_config") or {}
    if str(text.get("model_type")).startswith("qwen3_5") and "full_attention_interval" not in text:
        raise InputError(
            f"{config} has no `text_config.full_attention_interval`, which transformers drops when it saves. "
            "SGLang needs it: copy it from the original model's config."
        )


def require_images(release: str) -> None:
    if number_of(release) < number_of(_KEEPS_TOKENS_BESIDE_IMAGES):
        raise InputError(
            f"SGLang {release} may tokenise a prompt with images again, and so change it. "
            f"Use an image with SGLang {_KEEPS_TOKENS_BESIDE_IMAGES} or later."
        )


def _has_experts(model: str) -> bool:
    return read_outline(locate_model(model, config_only=True)).experts is not None
