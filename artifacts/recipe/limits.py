"""Upper limits on a recipe's numbers, so that a typo cannot cost gigabytes or hours.

They are not in the schema, since a run that is stored must open whatever it has.
"""

from collections.abc import Iterator
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.recipe.schema import Recipe

MOST_DEVICES = 16_384
MOST_PHASES = 32
MOST_SECTIONS_IN_A_LIST = 1000
_MOST_RESPONSES_IN_A_STEP = 10**6
_MOST_OF_ANY_COUNT = 10**12
# By the end of a key. The first that fits holds.
_MOST = {
    ".nodes": 4096,
    ".tensor": 256,
    ".pipeline": 256,
    ".context": 256,
    ".expert": 4096,
    ".data": MOST_DEVICES,
    ".replicas": MOST_DEVICES,
    "devices": MOST_DEVICES,
    ".workers": 4096,
    ".samples": 16_384,
    ".few_shot": 1000,
    ".max_staleness": 1000,
    ".prefetch_layers": 1000,
    ".rank": 65_536,
    ".concurrency": 65_536,
    ".prompts": 10**6,
    ".batch_size": 10**6,
    ".updates_per_step": 10**6,
    ".epochs": 10**6,
    "_tokens": 10**9,
    "_seconds": 10**9,
    "_minutes": 10**7,
}
_NOT_OURS = (".raw.", ".template_options.")


def require_at_most(name: str, value: float, most: int) -> None:
    if value > most:
        shown = f"{value:,}" if value < 10**18 else "too large"
        raise InputError(f"{name} is {shown}, and the limit is {most:,}. Lower it.")


def require_short_lists(settings: dict[str, Any]) -> None:
    """Runs before validation, which would take long on a huge list."""
    for key, sections in _lists_of_sections(settings):
        most = MOST_PHASES if key == "phases" else MOST_SECTIONS_IN_A_LIST
        require_at_most(f"The number of `{key}`", len(sections), most)


def _lists_of_sections(value: Any, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield prefix, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _lists_of_sections(item, f"{prefix}.{name}" if prefix else str(name))


def require_limits(recipe: Recipe) -> None:
    """Checks the top-level settings. Call it for each phase too."""
    for key, value in flatten(recipe.model_dump(exclude={"phases", "accelerators"})).items():
        if isinstance(value, int | float) and not any(part in key for part in _NOT_OURS):
            name = key.rstrip("0123456789").removesuffix(".")  # a list's item has the list's limit
            most = next((most for end, most in _MOST.items() if name.endswith(end)), None)
            if most or isinstance(value, int):
                require_at_most(f"`{key}`", value, most or _MOST_OF_ANY_COUNT)
    rollout = recipe.rollout
    require_at_most("The number of ranks in `train.parallel`", recipe.train.parallel.ranks, MOST_DEVICES)
    require_at_most("`rollout.replicas` times `rollout.tensor`", rollout.devices(rollout.replicas), MOST_DEVICES)
    require_at_most(
        "`rollout.prompts` times `rollout.samples`", rollout.prompts * rollout.samples, _MOST_RESPONSES_IN_A_STEP
    )
