"""Forks: a new run that goes on from another's checkpoint, with other settings."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import link_folder
from reprise.artifacts.files.digests import differences
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.checkpoints import STATE, Checkpoint, Checkpoints, History
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.phases import PHASE_SECTIONS
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.results import phase_of
from reprise.artifacts.store.runs import FORK, Fork, Run, RunRecord

# The checkpoint's tensors and the place of its schedule depend on these.
_FIXED = (
    *("model.path", "model.start_from", "model.digest", "model.precision", "rollout.select_prompts"),
    *("train.backend", "train.lora", "train.freeze_vision", "train.optimizer.decay_until"),
)


def forked_record(parent: Run, phase: str | None, step: int | None, overrides: Sequence[str], start: Path) -> RunRecord:
    """Raises InputError for a checkpoint that is not kept, and for a change that it cannot go on under."""
    if parent.record.kind != "pipeline":
        raise InputError(f"Run {parent.id} is of the kind `{parent.record.kind}`. Fork a run that has trained.")
    results = phase_of(parent, phase)
    whole, broken = Checkpoints(folder).survey() if (folder := results.folder("train")) else ([], {})
    kept = {each.state.step: each for each in whole}
    if not (checkpoint := kept.get(max(kept, default=0) if step is None else step)):
        reason = broken.get(Checkpoints(folder or start).folder(step or 0), "")
        steps = f"It has those of steps {', '.join(map(str, kept))}." if kept else "It has none at all."
        raise InputError(f"Run {parent.id} has no such checkpoint. {steps} {reason}".strip())
    recipe, step = override_recipe(parent.record.recipe, overrides, start), checkpoint.state.step
    _require_continuable(parent.record.recipe, recipe, results.name, step)
    names, origins = list(recipe.each_phase()), parent.record.fork.origins if parent.record.fork else {}
    earlier = {name: origins[name] for name in names[: names.index(results.name)] if name in origins}
    fork = Fork(run=parent.id, phase=results.name, step=step, checkpoint=checkpoint.folder, earlier=earlier)
    pinned = parent.record.model_dump(include={"snapshots", "champion", "commits", "forced"})
    return RunRecord(recipe=recipe, fork=fork, reuses=[parent.id], **pinned)


def _require_continuable(before: Recipe, after: Recipe, phase: str, step: int) -> None:
    def settings(recipe: Recipe, name: str, *sections: str) -> dict[str, Any]:
        own = recipe.each_phase().get(name)
        return flatten(own.model_dump(mode="json", include=set(sections))) if own else {}

    names = list(before.each_phase())
    for name in names[: names.index(phase)]:
        if changes := differences(*(settings(each, name, "seed", *PHASE_SECTIONS) for each in (before, after))):
            raise InputError(
                f"The phase `{name}` comes before the fork, and would change: {changes[0]}. "
                f"Set the key for the forked phase alone, as phases.{names.index(phase)}.KEY."
            )
    if not (own := after.each_phase().get(phase)):
        raise InputError(f"The fork goes on in the phase `{phase}`, which the overrides remove. Keep it.")
    old, new = (settings(each, phase, "model", "train", "rollout") for each in (before, after))
    _require_same(old, new)
    if own.algorithm.is_supervised != before.each_phase()[phase].algorithm.is_supervised:
        raise InputError("A fork cannot change between SFT and RL. Start a run with `model.path` set to the export.")
    if own.train.steps and own.train.steps < step:
        raise InputError(f"`train.steps` is {own.train.steps}, and the fork begins at step {step}. Raise it.")


def _require_same(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    fixed = [{key: value for key, value in each.items() if key.startswith(_FIXED)} for each in (before, after)]
    if changes := differences(*fixed):
        raise InputError(f"A fork cannot change this: {changes[0]}. Undo that, or start a new run.")


def keep_checkpoint(run: Run) -> None:
    """Gives a new fork its own links to the checkpoint, so that the other run's clean-up cannot take it."""
    if (fork := run.record.fork) and not (own := Checkpoints(run.folder / FORK).folder(fork.step)).exists():
        try:
            link_folder(Checkpoint.open(fork.checkpoint).folder, own)
        except (DamagedError, FileNotFoundError):
            raise InputError(f"The checkpoint of {fork.title} is no longer kept. Fork from another.") from None


def adopt_checkpoint(run: Run, stage_folder: Path, lineage: dict[str, Any]) -> None:
    """Makes the fork's checkpoint one of this stage, under its settings. From there on, it is any other run."""
    assert run.record.fork
    keep_checkpoint(run)
    step, own = run.record.fork.step, Checkpoints(stage_folder)
    state = (origin := Checkpoint.open(Checkpoints(run.folder / FORK).folder(step))).state
    _require_same(state.lineage, lineage)
    # Scores and rewards under other settings would choose the best step, and judge a collapse, wrongly.
    history = History(seconds=state.history.seconds, has_signal=state.history.has_signal)
    draft = own.begin()
    draft.rmdir()
    link_folder(origin.folder, draft)
    state.model_copy(update={"lineage": lineage, "history": history}).write(draft / STATE)
    shutil.rmtree(own.folder(step), ignore_errors=True)  # a damaged one
    draft.rename(own.folder(step))
