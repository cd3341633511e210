"""Runs `reprise run` in a new workspace, and measures its time and the memory of all its processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from reprise.artifacts.events import EventLog
from reprise.artifacts.workspace import HOME_VARIABLE, Workspace

_SAMPLE_SECONDS = 2


def measured_run(
    arguments: Sequence[str], of_training: Callable[[Path], dict[str, Any]] = lambda _: {}
) -> dict[str, Any]:
    """Only the engine environment is shared with your own workspace, so no score is reused.

    `of_training` is given the train stage's folder, and adds figures of its own.
    """
    images = Workspace.from_environment().images
    images.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as output:
        Workspace(Path(home)).images.symlink_to(images)
        command = [str(Path(sys.executable).with_name("reprise")), "run", *arguments, "--json"]
        start, peak = time.monotonic(), 0
        process = psutil.Popen(command, stdout=output, env={**os.environ, HOME_VARIABLE: home})
        while process.poll() is None:
            peak = max(peak, _memory_of_tree(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        seconds = time.monotonic() - start
        output.seek(0)
        result = json.load(output)
        if result["state"] != "completed":
            raise subprocess.CalledProcessError(1, command)
        training = of_training(Path(result["dir"], "train", result["stages"]["train"]["fingerprint"]))
    return {
        "seconds": round(seconds),
        "peak_gib": round(peak / 2**30, 1),
        "stage_seconds": {name: round(stage["seconds"]) for name, stage in result["stages"].items()},
        "eval": result["eval"],
        "promoted": result["promoted"],
        **training,
    }


def steps_of(train_folder: Path) -> list[dict[str, float]]:
    (log,) = train_folder.glob("logs/*/events.jsonl")
    return [event.values for event in EventLog(log).read_new() if "seconds/step" in event.values]


def _memory_of_tree(root: psutil.Process) -> int:
    """The proportional set size, which counts a shared page once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
