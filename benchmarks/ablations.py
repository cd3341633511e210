"""What a step teaches, with one setting changed at a time: the same task, seeds and number of steps in each arm.

An arm is a list of overrides, as in "rollout.max_staleness=1". Only the train job runs, on one pool for all.
Prints a line of JSON for each run, and then for each arm, with its paired gain over the first.
"""

import argparse
import json
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from accuracy_tasks import Row, Task, aisles, arithmetic
from scipy import stats
from sides import engine_environment, write_recipe

from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import Tracker
from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.jobs_api import JobsApi
from reprise.engines.pools.local import LocalPool
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.base.context import Context, Result
from reprise.tasks.check import Check
from reprise.tasks.pool import Pool
from reprise.tasks.train import Train

TASKS = {"aisles": aisles, "arithmetic": arithmetic}
_ACCURACY = "eval/test/accuracy"


def train(task: Task, overrides: list[str], steps: int, folder: Path, pool: LocalPool, api: JobsApi) -> list[Event]:
    """The job is ended after its scoring of that step, so that it spends no time on a checkpoint."""
    run = Run(folder, RunRecord(recipe=read_recipe(str(write_recipe(task, folder)), overrides, folder)))
    code, tracked = Path(__file__).absolute().parents[1] / "src", Tracker(folder).pipeline_run
    context = Context(Workspace.from_environment(), run, code, None, tracked, None, None)  # no stage reports here
    check = Check(context)
    stage = Train(context, Pool(context, engine_environment()), Result(check.produce(), check.folder, digest=""))
    stage.job().write((attempt := Attempt.numbered(stage.logs, 1)).spec)
    pool.submit_attempt(code, folder.name, "reprise.engines.jobs.train", attempt)
    events: list[Event] = []
    while not any(each.step == steps and _ACCURACY in each.values for each in events):
        if (status := api.status(folder.name)) is None or status.ended:
            raise SystemExit(attempt.log.read_text()[-3000:])
        time.sleep(0.5)
        events += attempt.events.read_new()
    api.end([folder.name])
    return [each for each in events if each.step <= steps]


def figures_of(events: list[Event]) -> Row:
    steps = [each.values for each in events if "reward" in each.values]
    scores = [each for each in events if _ACCURACY in each.values]
    return {
        "accuracies": [round(each.values[_ACCURACY], 3) for each in scores],
        "accuracy": fmean(each.values[_ACCURACY] for each in scores[1:]),
        "seconds": scores[-1].time - scores[0].time,
        **{name: fmean(step[name] for step in steps) for name in ("mixed_groups", "clip_share", "logprob_gap")},
    }


def summary(runs: list[Row], first: list[Row]) -> Row:
    """`accuracy` is the mean of a run's scorings after the start. The interval is 95%, over the seeds."""
    means = {name: round(fmean(run[name] for run in runs), 3) for name in runs[0] if name != "accuracies"}
    gains = [own["accuracy"] - other["accuracy"] for own, other in zip(runs, first, strict=True)]
    if len(set(gains)) > 1:
        interval = stats.ttest_1samp(gains, 0).confidence_interval()
        means["gain"] = [round(float(each), 3) for each in (fmean(gains), *interval)]
    return means


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    task, runs = TASKS[arguments.task](True), {arm: list[Row]() for arm in arguments.arms}
    task = replace(task, train=task.train[: arguments.rows], learning_rate=arguments.learning_rate)
    pool = LocalPool(scratch / "pool", engine_environment().python, find_accelerator("cpu"), devices=2)
    with pool.running() as api:
        for seed in range(arguments.seeds):
            for arm, own in runs.items():
                folder = Path(tempfile.mkdtemp(dir=scratch))
                events = train(replace(task, seed=seed), arm.split(), arguments.steps, folder, pool, api)
                own.append(figures_of(events))
                print(json.dumps({"arm": arm, "seed": seed, **own[-1]}), flush=True)
                shutil.rmtree(folder, ignore_errors=True)
    for arm, own in runs.items():
        print(json.dumps({"arm": arm, **summary(own, runs[arguments.arms[0]])}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="+")
    parser.add_argument("--task", choices=TASKS, default="aisles")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=8, help="A multiple of 4.")
    parser.add_argument("--rows", type=int, help="Trains on only so many. Prompt selection needs several passes.")
    parser.add_argument("--learning-rate", type=float, default=4e-5)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
