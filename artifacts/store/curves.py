"""The metrics of the steps that led to a train stage's weights, across attempts and earlier settings."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.manifests import LOGS


def steps_of(stage_folder: Path, later: Collection[Path] = ()) -> list[Event]:
    """The metrics of each step, in order. Steps that a crash has undone are left out."""
    steps: dict[tuple[int, str], Event] = {}
    for number in range(1, Attempt.count(stage_folder / LOGS) + 1):
        attempt = Attempt.numbered(stage_folder / LOGS, number)
        events = [event for event in attempt.events.read_new() if event.kind in ("metrics", "started")]
        if not events and steps:
            continue
        checkpoint = _resumed(attempt)
        if checkpoint and checkpoint.parents[1].name != stage_folder.name:
            steps = {_key(event): event for event in steps_before(checkpoint, stage_folder, later)}
        else:
            steps = {key: event for key, event in steps.items() if checkpoint and event.step <= _step_of(checkpoint)}
        for event in events:
            if event.kind == "started":
                steps = {key: each for key, each in steps.items() if each.step <= event.step}
            else:
                steps[_key(event)] = event
    return [steps[key] for key in sorted(steps)]


def steps_before(checkpoint: Path, resuming: Path, later: Collection[Path] = ()) -> list[Event]:
    """The training steps that led to a checkpoint in another stage folder, whose evaluations may be of other rows."""
    source = resuming.with_name(checkpoint.parents[1].name)
    events = [] if source in (resuming, *later) else steps_of(source, [*later, resuming])
    return [event for event in events if event.step <= _step_of(checkpoint) and is_training(event)]


def is_training(event: Event) -> bool:
    """Whether it has the metrics of a training step, and not those of a held-out evaluation."""
    return "reward" in event.values or "epoch" in event.values


def _key(event: Event) -> tuple[int, str]:
    """A step can have several evaluations, which follow it."""
    return event.step, "" if is_training(event) else min(event.values, default="")


def _resumed(attempt: Attempt) -> Path | None:
    with suppress(FileNotFoundError, ValueError):
        if checkpoint := json.loads(attempt.spec.read_bytes()).get("resume_from"):
            return Path(checkpoint)
    return None


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
