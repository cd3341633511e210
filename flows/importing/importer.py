"""The whole import: read the script, apply its project's rules, and check what comes of them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.draft import FIELDS, RecipeDraft
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.images.spec import spec_of
from reprise.engines.models.layouts import require_batch
from reprise.engines.pools.placement import Devices
from reprise.engines.rl.methods import Method
from reprise.engines.rl.schedules import require_schedule
from reprise.engines.trainers.backends import TRAINERS, require_settings
from reprise.flows.importing import slime, slime_sft, verl, verl_sft
from reprise.flows.importing.launch import read_launch
from reprise.flows.importing.layout_rules import put_accelerator, put_degrees, put_memory, put_timeout
from reprise.flows.importing.objectives import is_supervised
from reprise.flows.importing.raw_flags import put_raw_flags
from reprise.flows.importing.rules import copy_plain_keys, put_evaluation
from reprise.flows.importing.shell.gaps import redacted
from reprise.flows.importing.translation import FlagStatus, Translation

# Written even if they have Reprise's default, since readers look for them.
_ALWAYS_SHOWN = (
    "reward.name",
    "algorithm.name",
    "train.steps",
    "train.batch_size",
    "rollout.prompts",
    "rollout.samples",
    "rollout.max_staleness",
    "pool.accelerator",
)
# `sft` has other defaults for these than their fields have.
_SHOWN_FOR_SFT = ("train.optimizer.learning_rate", "train.optimizer.decay")


@dataclass(frozen=True)
class ImportResult:
    text: str
    flags: dict[str, FlagStatus]
    open: dict[str, str]
    """The keys that the user must fill in, each with the reason."""
    problems: list[str]
    """The settings that Reprise would refuse."""
    notes: list[str]


def import_script(
    script: Path, variables: Mapping[str, str], overrides: Sequence[str], directory: Path
) -> ImportResult:
    launch = read_launch(script, variables, directory)
    job = Translation(launch, directory, RecipeDraft(overrides))
    job.is_supervised = is_supervised(job)
    project = {"slime": slime_sft if job.is_supervised else slime, "verl": verl, "verl_sft": verl_sft}[launch.project]
    accelerator = put_accelerator(job, script.name)
    project.put_engines(job)
    copy_plain_keys(job)
    project.put_data(job)
    if job.is_supervised:
        put_evaluation(job)
    project.put_batches(job)
    project.put_algorithm(job)
    project.put_schedule(job)
    put_degrees(job, accelerator)
    project.put_roles(job)
    put_memory(job)
    put_timeout(job)
    put_raw_flags(job, accelerator)

    draft, flags = job.draft, job.statuses()
    if draft.values.get("placement.colocate") and not accelerator.has_ipc:
        draft.put("rollout.sync", "disk", "On this accelerator, two processes on one device cannot share its memory")
    problems = [redacted(each, launch.secrets) for each in (*job.problems, *_problems(draft, directory))]
    notes = [
        redacted(each, launch.secrets)
        for each in dict.fromkeys([*job.notes, *_absent_files(draft), *_lacking_arguments(draft, script)])
    ]
    _tidy(draft, accelerator)
    heading = [f"Imported from {script.name}.", *(f"Fix: {each}" for each in problems), *notes]
    heading += [f"Unmapped: {flag}: {status.detail}." for flag, status in flags.items() if status.state == "unmapped"]
    return ImportResult(draft.text(heading), flags, draft.open, problems, notes)


def _problems(draft: RecipeDraft, directory: Path) -> list[str]:
    """The checks that need neither the model nor a device. A check that reads a FILL_IN key is skipped."""
    try:
        recipe = draft.recipe(directory)
    except InputError as error:
        return str(error).splitlines()
    checks: dict[tuple[str, ...], Callable[[], object]] = {
        ("algorithm.", "rollout.samples", "rollout.max_new"): lambda: Method.of(recipe.algorithm, recipe.rollout),
        ("train.optimizer.", "train.steps"): lambda: require_schedule(recipe.with_steps(rows=NO_STEP_LIMIT).train),
        ("train.backend", "train.lora"): lambda: require_settings(recipe.train),
        ("train.backend", "rollout.backend"): lambda: _require_image(recipe),
        ("train.parallel", "train.updates", "rollout."): lambda: _require_batch(recipe),
        ("train.parallel", "placement", "rollout."): lambda: Devices.of(recipe).require_room_for(
            recipe.rollout.replicas
        ),
    }
    problems = []
    for reads, check in checks.items():
        try:
            if not any(key.startswith(reads) for key in draft.open):
                check()
        except InputError as error:
            problems.append(str(error))
    return problems


def _require_batch(recipe: Recipe) -> None:
    if not recipe.algorithm.is_supervised:
        require_batch(recipe.train, recipe.rollout)


def _require_image(recipe: Recipe) -> None:
    if release := spec_of(recipe).versions.get("transformers"):
        TRAINERS[recipe.train.backend].require_transformers(release)


def _absent_files(draft: RecipeDraft) -> list[str]:
    paths = {key: str(path) for key, path in draft.values.items() if key.endswith(".path") and str(path)[:1] in "/~"}
    absent = [key for key, path in paths.items() if not os.path.exists(os.path.expanduser(path))]  # noqa: PTH110, PTH111
    return [f"These paths are not on this machine: {', '.join(f'`{key}`' for key in absent)}."] if absent else []


def _lacking_arguments(draft: RecipeDraft, script: Path) -> list[str]:
    if not any(re.search(r"\$\d, which is not set", reason) for reason in draft.open.values()):
        return []
    return [f"The script takes arguments. Write `bash {script.name} ARGUMENT...` to a file, and import that."]


def _tidy(draft: RecipeDraft, accelerator: Accelerator) -> None:
    """Drops defaults, and moves engine flags under `accelerators`, so that the recipe also runs on other devices."""
    shown = (*_ALWAYS_SHOWN, *(_SHOWN_FOR_SFT if draft.values.get("algorithm.name") == "sft" else ()))
    for key, value in list(draft.values.items()):
        if key.startswith(("rollout.raw.", "train.raw.moe_")):
            draft.values[f"accelerators.{accelerator.name}.{key}"] = draft.values.pop(key)
        elif key not in shown and key not in draft.comments and _is_default(key, value):
            del draft.values[key]


def _is_default(key: str, value: object) -> bool:
    if not (field := FIELDS.get(key)) or field.annotation is None:
        return False
    try:
        return bool(TypeAdapter(field.annotation).validate_python(value) == field.default)
    except ValidationError:
        return False
