"""Runs `reprise run` in a new workspace, and measures its time and the memory of all its processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from reprise.artifacts.formats.events import Event, EventLog
from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace

_SAMPLE_SECONDS = 4
DEMOS_RL = ["demo", "phases=[]", "train.optimizer.learning_rate=5e-5", "eval.max_new_tokens=null"]
"""The demo's task with RL alone, from the starting model."""


def measured_run(
    arguments: Sequence[str], of_training: Callable[[Path], dict[str, Any]] = lambda _: {}, with_memory: bool = True
) -> dict[str, Any]:
    """`of_training` is given the train stage's folder, and adds figures of its own."""
    with tempfile.TemporaryFile() as output, _started(arguments, output) as (process, _):
        start = time.monotonic()
        peak = peak_gib(process) if with_memory else 0.0
        process.wait()
        seconds = time.monotonic() - start
        output.seek(0)
        result = json.load(output)
        if result["state"] != "completed":
            raise subprocess.CalledProcessError(1, process.args)
        training = of_training(Path(result["dir"], "train", result["stages"]["train"]["fingerprint"]))
    return {
        "seconds": round(seconds),
        "peak_gib": peak,
        "stage_seconds": {name: round(stage["seconds"]) for name, stage in result["stages"].items()},
        "eval": result["eval"],
        "phases": result["phases"],
        "promoted": result["promoted"],
        **training,
    }


@dataclass(frozen=True)
class Training:
    started: float
    """When the command did."""
    events: list[Event]
    peak_gib: float

    @property
    def ready(self) -> float:
        return next(event.time for event in self.events if event.message == "the engines are ready")

    @property
    def steps(self) -> list[dict[str, float]]:
        return steps_in(self.events)


def training_until(
    arguments: Sequence[str],
    is_enough: Callable[[list[Event]], bool],
    before: Sequence[str] = (),
    with_memory: bool = False,
) -> Training:
    """Cancels the run once its train job's events are enough, or its last ones. `before` are commands to run first.

    Measuring the memory slows the run a little.
    """
    with _started([*arguments, "recovery.cancel_seconds=0"], subprocess.DEVNULL, before) as (process, home):
        started = time.time()

        def events() -> list[Event]:
            return [
                each for log in home.glob("runs/*/train/*/logs/*/events.jsonl") for each in EventLog(log).read_new()
            ]

        def is_over() -> bool:
            return is_enough(so_far := events()) or any(each.kind == "result" for each in so_far)

        peak = peak_gib(process, until=is_over) if with_memory else 0.0
        while process.poll() is None and not is_over():
            time.sleep(1)
        if not is_over():
            raise subprocess.CalledProcessError(1, process.args)
        return Training(started, events(), peak)


@contextmanager
def _started(
    arguments: Sequence[str], output: IO[bytes] | int, before: Sequence[str] = ()
) -> Iterator[tuple[psutil.Popen, Path]]:
    """Only the engine environment is shared with your own workspace, so no score is reused."""
    images = Workspace.from_environment().images
    images.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        Workspace(Path(home)).images.symlink_to(images)
        reprise, variables = str(Path(sys.executable).with_name("reprise")), {**os.environ, HOME_VARIABLE: home}
        for command in before:
            subprocess.run([reprise, command], check=True, stdout=subprocess.DEVNULL, env=variables)
        process = psutil.Popen([reprise, "run", *arguments, "--json"], stdout=output, env=variables)
        try:
            yield process, Path(home)
        finally:
            if process.poll() is None:
                process.send_signal(signal.SIGTERM)
            process.wait()
            if before:
                subprocess.run([reprise, "down"], check=True, stdout=subprocess.DEVNULL, env=variables)


def steps_of(train_folder: Path) -> list[dict[str, float]]:
    (log,) = train_folder.glob("logs/*/events.jsonl")
    return steps_in(EventLog(log).read_new())


def steps_in(events: Sequence[Event]) -> list[dict[str, float]]:
    return [event.values for event in events if "seconds/step" in event.values]


def peak_gib(process: psutil.Popen, until: Callable[[], bool] = lambda: False) -> float:
    """Returns when the process has ended, at the latest."""
    peak = 0
    while process.poll() is None and not until():
        peak = max(peak, _memory_of_tree(process))
        with suppress(psutil.TimeoutExpired):
            process.wait(_SAMPLE_SECONDS)
    return round(peak / 2**30, 1)


def _memory_of_tree(root: psutil.Process) -> int:
    """The proportional set size, which counts a shared page once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
