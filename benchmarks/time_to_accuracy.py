"""Wall time from the command to a held-out accuracy: Reprise against TRL, in turn, on the same cores.

Start-up and scoring count on both sides. Reprise starts in a new workspace, with its own Prefect and MLflow. Only
installing and downloading are left out. Each side first takes its best of the same three learning rates, by one run
each on other rows and another seed.

Prints a line of JSON for each run. In the last, `to_accuracy` is TRL's median time over Reprise's on the worse of the
RL tasks, and `sft_to_accuracy` is the same for SFT. There Reprise's time includes its checkpoint, its export and its
scoring of the starting model, and TRL's has none of these.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from accuracy_tasks import Row, Task, aisles, arithmetic, worked_solutions
from measured_run import measured_run, steps_in, steps_of, training_until
from sides import install_both, start_trl, write_recipe

from reprise.artifacts.formats.events import Event

TASKS = {"arithmetic": arithmetic, "aisles": aisles, "sft": worked_solutions}
RL_RATES, SFT_RATES = (4e-5, 8e-5, 2e-5), (2e-4, 4e-4, 1e-4)
SEARCH_SEED = 100
_ACCURACY = "eval/test/accuracy"


@dataclass(frozen=True)
class Outcome:
    scores: list[tuple[int, float, float]]
    """The step, the accuracy, and the seconds since the command."""
    step_seconds: list[float]

    def reached(self, task: Task, cap: float) -> tuple[int | None, float]:
        """The step and the time. A run that never gets there counts as the cap."""
        found = ((step, at) for step, accuracy, at in self.scores if accuracy >= task.target and at < cap)
        return next(found, (None, cap))


Side = Callable[[Task, Path, float], Outcome]


def run_reprise(task: Task, folder: Path, cap: float, overrides: Sequence[str] = ()) -> Outcome:
    arguments, deadline = [str(write_recipe(task, folder)), *overrides], time.time() + cap
    if task.is_supervised:  # its accuracy is known only once the run has its verdict
        result = measured_run(arguments, lambda train: {"steps": steps_of(train)}, with_memory=False)
        score = task.steps, result["eval"][0]["accuracy"], result["seconds"]
        return Outcome([score], [step["seconds/step"] for step in result["steps"]])

    def is_enough(events: list[Event]) -> bool:
        has_collapsed = any(each.kind == "alarm" and "collapse" in each.values["name"] for each in events)
        is_there = any(each.values.get(_ACCURACY, 0) >= task.target for each in events)
        return is_there or has_collapsed or time.time() > deadline

    run = training_until(arguments, is_enough)
    scores = [(e.step, e.values[_ACCURACY], e.time - run.started) for e in run.events if _ACCURACY in e.values]
    return Outcome(scores, [step["seconds/step"] for step in steps_in(run.events)])


def run_trl(task: Task, folder: Path, cap: float, settings: Row) -> Outcome:
    process, started = start_trl(task, folder, settings), time.time()
    try:
        with suppress(psutil.TimeoutExpired):
            if code := process.wait(None if task.is_supervised else cap):
                raise subprocess.CalledProcessError(code, process.args)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()
    result = json.loads((folder / "result.json").read_text())
    return Outcome([(step, score, at - started) for step, score, at in result["accuracies"]], result["seconds"])


def measure(side: Side, task: Task, cap: float, /, **labels: object) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        outcome = side(task, Path(folder), cap)
    step, seconds = outcome.reached(task, cap)
    figures = {
        "seed": task.seed,
        "learning_rate": task.learning_rate,
        "seconds": round(seconds, 1),
        "steps": step,
        "seconds_a_step": round(median(outcome.step_seconds or [0]), 2),
        "scores": [(step, round(accuracy, 3), round(at)) for step, accuracy, at in outcome.scores],
    }
    print(json.dumps(labels | figures), flush=True)
    return outcome


def best_rate(side: Side, task: Task, cap: float, /, **labels: object) -> float:
    """In RL the soonest, so a run ends once it cannot be that. If none gets there, and in SFT, the most accurate."""
    ranks = {}
    for rate in SFT_RATES if task.is_supervised else RL_RATES:
        outcome = measure(side, replace(task, seed=SEARCH_SEED, learning_rate=rate), cap, **labels, search=True)
        step, seconds = outcome.reached(task, cap)
        if step is not None and not task.is_supervised:
            cap, ranks[rate] = seconds, (0, seconds)
        else:
            ranks[rate] = 1, -max((accuracy for _, accuracy, _ in outcome.scores), default=0)
    return min(ranks, key=ranks.__getitem__)


def medians(name: str, sides: dict[str, Side], arguments: argparse.Namespace) -> dict[str, Row]:
    cap, task, times = arguments.cap, TASKS[name](False), {side: list[float]() for side in sides}
    rates = {
        side: arguments.learning_rate or best_rate(run, TASKS[name](True), cap, task=name, side=side)
        for side, run in sides.items()
    }
    for seed in range(arguments.seeds):
        for side in list(sides)[:: -1 if seed % 2 else 1]:  # the machine's speed drifts
            own = replace(task, seed=seed, learning_rate=rates[side])
            times[side].append(measure(sides[side], own, cap, task=name, side=side).reached(own, cap)[1])
    return {
        side: {"seconds": round(median(each), 1), "at_the_cap": each.count(cap), "learning_rate": rates[side]}
        for side, each in times.items()
    }


def main(arguments: argparse.Namespace) -> None:
    known: dict[str, Side] = {
        "trl": partial(run_trl, settings=arguments.trl),
        "reprise": partial(run_reprise, overrides=arguments.overrides),
    }
    sides = {name: known[name] for name in arguments.sides.split(",")}
    install_both()
    found = {name: medians(name, sides, arguments) for name in arguments.tasks.split(",")}
    compared = found.items() if len(sides) == len(known) else ()
    ratios = {name: round(each["trl"]["seconds"] / each["reprise"]["seconds"], 2) for name, each in compared}
    of_rl = min((ratio for name, ratio in ratios.items() if name != "sft"), default=None)
    print(json.dumps({"to_accuracy": of_rl, "sft_to_accuracy": ratios.get("sft"), "ratios": ratios, "medians": found}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="For Reprise's recipe.")
    parser.add_argument("--quick", action="store_true", help="Three seeds of `aisles`, with a cap of 280 s.")
    parser.add_argument("--tasks", default=",".join(TASKS))
    parser.add_argument("--sides", default="trl,reprise")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cap", type=float, default=400, help="Seconds for one run.")
    parser.add_argument("--learning-rate", type=float, help="For both sides, in place of the search.")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="Other settings for TRL.")
    if parser.parse_args().quick:
        parser.set_defaults(tasks="aisles", seeds=3, cap=280)  # twelve runs at the cap take under an hour
    main(parser.parse_args())
