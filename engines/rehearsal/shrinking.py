"""The recipe that a rehearsal runs: the user's, on this machine, for tiny models, with little of everything."""

from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.rehearsals import Rehearsal
from reprise.artifacts.recipe.layers import for_accelerator
from reprise.artifacts.recipe.phases import PHASE_SECTIONS
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.algorithm import DynamicSampling
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.models.config import read_model_config
from reprise.engines.rehearsal.layout import Layout
from reprise.engines.trainers.backends import TRAINERS

_Settings = dict[str, Any]
STEPS = 3
TRAINING_ROWS, HELD_OUT_ROWS = 64, 8
_PROMPTS = _SAMPLES = _SFT_ROWS = 4
_NEW_TOKENS, _EPISODE_TOKENS = 24, 128
_SPARE_CACHE_TOKENS = 8192
# At the usual rates, a few updates move no weight by as much as bfloat16 can show.
_LEAST_RATE = 3e-4


def shrunk(rehearsal: Rehearsal, layouts: Mapping[str, Layout]) -> Recipe:
    """`layouts` are by the name of each phase."""
    phases = {
        name: _shrunk_phase(rehearsal, name, recipe, layouts[name])
        for name, recipe in rehearsal.original.each_phase().items()
    }
    written = [{"name": name, **{key: own[key] for key in PHASE_SECTIONS}} for name, own in phases.items() if name]
    return Recipe.model_validate([*phases.values()][-1] | {"phases": written})


def _shrunk_phase(rehearsal: Rehearsal, name: str, recipe: Recipe, layout: Layout) -> _Settings:
    tiny, *others = rehearsal.twins
    teachers = {path: str(each.folder) for path, each in zip(rehearsal.original.teachers, others, strict=True)}
    settings = recipe.model_dump(mode="json", exclude={"storage", "retention", "accelerators"})
    settings["alarms"] = {}
    settings["model"] |= {"path": str(tiny.folder), "start_from": "base"}
    settings["algorithm"]["teacher"]["path"] = teachers.get(recipe.algorithm.teacher.path or "")
    settings["algorithm"]["dynamic_sampling"]["window"] = DynamicSampling().window
    settings["placement"] = layout.placement.model_dump()
    # A process that dies is a finding here, and is not replaced.
    settings["recovery"] |= {"trainer_restarts": 0, "generator_restarts": 0, "cancel_seconds": 0}
    _lower(settings["reward"], workers=2)
    _move_to_this_machine(settings, recipe, tiny.folder)
    settings["rollout"]["max_staleness"] = recipe.rollout.staleness_under(recipe.train)  # the learning rate is raised
    _shrink_training(settings["train"], layout)
    if recipe.algorithm.is_supervised:
        _lower(settings["train"], batch_size=max(_SFT_ROWS, layout.trainer.copies))
    _shrink_rollouts(settings, layout, max(each.longest for each in rehearsal.sets))
    _shrink_data(settings, [limit for each in rehearsal.sets if each.phase == name for limit in each.limits])
    _shrink_evaluation(settings["eval"], [each.limits[0] for each in rehearsal.sets[-len(recipe.eval.sets) :]])
    return settings


def _lower(section: _Settings, **most: float) -> None:
    section |= {key: min(section[key], limit) for key, limit in most.items() if section[key] is not None}


def _shrink_training(train: _Settings, layout: Layout) -> None:
    train |= {
        "steps": STEPS,
        "epochs": None,
        "max_minutes": None,
        "save_every": 1,
        "parallel": layout.trainer.model_dump(),
    }
    _lower(train, updates_per_step=2, micro_batch_tokens=512)
    optimizer = train["optimizer"]
    optimizer |= {"learning_rate": max(optimizer["learning_rate"], _LEAST_RATE), "decay_until": None}
    _lower(optimizer, warmup_steps=1)


def _shrink_rollouts(settings: _Settings, layout: Layout, longest_prompt: int) -> None:
    rollout, algorithm = settings["rollout"], settings["algorithm"]
    if max(rollout["tensor"]) != layout.replica:  # some flags divide the replica's ranks
        rollout["raw"] = {}
    rollout |= {"replicas": 1, "tensor": layout.replica}
    before = Rollout(**rollout)
    new_tokens, tokens_before = _EPISODE_TOKENS if before.has_episodes else _NEW_TOKENS, before.max_new_tokens
    _lower(rollout, prompts=_PROMPTS, samples=_SAMPLES, concurrency=_PROMPTS * _SAMPLES, max_new_tokens=new_tokens)
    cache_tokens = before.longest_prompt(longest_prompt) + _SPARE_CACHE_TOKENS
    rollout["cache_tokens"] = min(before.cache_tokens or cache_tokens, cache_tokens)
    _lower(settings["eval"], max_new_tokens=new_tokens)
    parts = settings["train"]["updates_per_step"] * layout.trainer.copies
    rollout["prompts"] = next(each for each in count(rollout["prompts"]) if each * rollout["samples"] % parts == 0)
    if algorithm["overlong_tokens"]:
        algorithm["overlong_tokens"] = max(1, algorithm["overlong_tokens"] * rollout["max_new_tokens"] // tokens_before)


def _shrink_data(settings: _Settings, limits: Sequence[int]) -> None:
    train, validation = settings["data"]["train"], settings["validation"]
    # The last phase has further limits, which are the evaluation's.
    for source, limit in zip(
        [*(train if isinstance(train, list) else [train]), *validation["sets"]], limits, strict=False
    ):
        source["limit"] = limit
    if validation["sets"]:
        # Scores from both sides of the kill compete. No early stop: a tiny model's seldom improve.
        validation |= {"every": 1, "patience": None}


def _shrink_evaluation(evaluation: _Settings, limits: Sequence[int]) -> None:
    for held_out, limit in zip(evaluation["sets"], limits, strict=True):
        held_out["limit"] = limit
        _lower(held_out, samples=2)
    for task in evaluation["lm_eval"]:
        task["limit"] = min(task["limit"] or 2, 2)
    evaluation["every"] = evaluation["every"] and STEPS


def _move_to_this_machine(settings: _Settings, recipe: Recipe, model: Path) -> None:
    """Replaces the pool, the image and the raw settings that belong to a cluster. It changes `settings` in place."""
    host, own = find_accelerator(Pool().accelerator), recipe.model_dump(mode="json")
    here = own if recipe.pool.accelerator == host.name else for_accelerator(own, host.name)
    variables = here["pool"].get("environment", {})  # the user's functions may read them
    if (recipe.pool.kind, recipe.pool.accelerator) != (Pool().kind, host.name):
        settings["image"] = _image_here(here.get("image", {}), recipe.image.python)
        settings["rollout"]["raw"] = {}
        variables = {name: value for name, value in variables.items() if not _is_of_the_nodes(name, host)}
    settings["pool"] = {"timeout_seconds": recipe.pool.timeout_seconds, "environment": variables}
    _suit_kernels(settings, recipe, host, has_linear_attention=bool(read_model_config(model).linear))
    trainer = TRAINERS[recipe.train.backend]
    settings["train"]["raw"] = trainer.raw_for_rehearsal(recipe.train, settings["model"]["precision"])


def _is_of_the_nodes(variable: str, host: Accelerator) -> bool:
    return variable in host.interface_variables or variable.startswith("LD_") or variable == "PATH"


def _image_here(image: _Settings, python_of_the_nodes: str | None) -> _Settings:
    if (python := image.get("python")) and python != python_of_the_nodes:
        return {"python": python}
    # The user's functions may import those packages. Patches are for other releases.
    downloads = [each for each in image.get("mirrors", ()) if "://" in each["of"]]
    return {"packages": image.get("packages", ()), "indexes": image.get("indexes", ()), "mirrors": downloads}


def _suit_kernels(settings: _Settings, recipe: Recipe, host: Accelerator, has_linear_attention: bool) -> None:
    """Turns off what the generator's kernels for this machine cannot do."""
    model, train, generator = settings["model"], settings["train"], GENERATORS[recipe.rollout.backend]
    without_replay = recipe.model_copy(update={"train": recipe.train.model_copy(update={"replay_experts": False})})
    try:
        precision = host.fastest_precision() if model["precision"] == "auto" else model["precision"]
        generator.require_kernels(host, without_replay, has_linear_attention, precision)
    except InputError:
        model["precision"] = "bfloat16"
    try:
        generator.require_kernels(host, recipe, has_linear_attention, "bfloat16")
    except InputError:
        train["replay_experts"] = False
