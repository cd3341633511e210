"""Finds the success rates that an earlier run has stored, for this run's prompt selection to start from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from reprise.artifacts.files.digests import differences
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats import success_rates
from reprise.artifacts.formats.jobs import EarlierRates
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.workspace import Workspace

# What a success rate depends on, beside the problem and the model.
_SAME_TASK = (
    "reward.",
    *(f"rollout.{key}" for key in ("max_new_tokens", "stop", "temperature", "top_", "episode", "agent")),
)


def earlier_rates(workspace: Workspace, run: Run, stage: str, inputs: Mapping[str, Any]) -> EarlierRates | None:
    """`stage` and `inputs` are the train stage's. Only the same stage of the same task has rates that hold."""
    for earlier, starts_over in _candidates(workspace, run):
        if not (status := earlier.record.progress.stages.get(stage)) or not status.fingerprint:
            continue
        folder = earlier.folder / "train" / status.fingerprint
        with suppress(FileNotFoundError, DamagedError):
            manifest, file = Manifest.read(folder / MANIFEST), folder / success_rates.FILE
            is_intact = manifest.files.get(file.name) == workspace.digests.of(file)
            if is_intact and not differences(_task_of(manifest.reads), _task_of(inputs)):
                return EarlierRates(run=earlier.id, file=file, starts_over=starts_over)
    return None


def _candidates(workspace: Workspace, run: Run) -> Iterator[tuple[Run, bool]]:
    """The runs of its series that had the same starting model, newest first, and then the run that made that model."""
    start, others = run.recipe.model.path, [each for each in workspace.all_runs()[0] if each.id != run.id]
    for other in others if run.record.series else ():
        if other.record.series == run.record.series and other.recipe.model.path == start:
            yield other, True
    for other in others:
        if (export := other.record.progress.model) and other.folder / export == Path(start):
            yield other, False


def _task_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in inputs.items() if key.startswith(_SAME_TASK) and key != "reward.code"}
