"""What becomes of a recipe's pool, image and raw settings when it is rehearsed on this host."""

from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.layers import moved
from reprise.artifacts.recipe.schema import Pool, Recipe
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.models.shape import read_outline
from reprise.engines.trainers.megatron.raw import EVERYWHERE

_Settings = dict[str, Any]


def move_here(settings: _Settings, recipe: Recipe, twin: Path) -> None:
    """`settings` are the recipe's, and are changed in place."""
    host, own = find_accelerator(Pool().accelerator), recipe.model_dump(mode="json")
    here = own if recipe.pool.accelerator == host.name else moved(own, host.name)
    variables = here["pool"].get("environment", {})  # the user's functions may read them
    if (recipe.pool.kind, recipe.pool.accelerator) != (Pool().kind, host.name):
        settings["image"] = _image_here(here.get("image", {}), recipe.image.python)
        settings["rollout"]["raw"] = {}
        variables = {name: value for name, value in variables.items() if not _is_of_the_nodes(name, host)}
    settings["pool"] = {"timeout_seconds": recipe.pool.timeout_seconds, "environment": variables}
    if recipe.rollout.backend == "vllm":
        _suit_vllm(settings, recipe, host, has_linear_attention=bool(read_outline(twin).linear))
    settings["train"]["raw"] = {
        key: value
        for key, value in recipe.train.raw.items()
        if (known := EVERYWHERE.get(key.replace("-", "_")))
        and "layers" not in key
        and (known.needs != "bfloat16" or settings["model"]["precision"] == "bfloat16")
    }


def _is_of_the_nodes(variable: str, host: Accelerator) -> bool:
    return variable in host.interface_variables or variable.startswith("LD_") or variable == "PATH"


def _image_here(image: _Settings, python_of_the_nodes: str | None) -> _Settings:
    if (python := image.get("python")) and python != python_of_the_nodes:
        return {"python": python}
    # The user's functions may import those packages. Patches are for other releases.
    downloads = [each for each in image.get("mirrors", ()) if "://" in each["of"]]
    return {"packages": image.get("packages", ()), "indexes": image.get("indexes", ()), "mirrors": downloads}


def _suit_vllm(settings: _Settings, recipe: Recipe, host: Accelerator, has_linear_attention: bool) -> None:
    """Gives up what its kernels for this host lack."""
    model, train = settings["model"], settings["train"]
    without_replay = recipe.model_copy(update={"train": recipe.train.model_copy(update={"replay_experts": False})})
    try:
        precision = host.fastest_precision() if model["precision"] == "auto" else model["precision"]
        host.require_for_vllm(without_replay, has_linear_attention, precision)
    except InputError:
        model["precision"] = "bfloat16"
    try:
        host.require_for_vllm(recipe, has_linear_attention, "bfloat16")
    except InputError:
        train["replay_experts"] = False
