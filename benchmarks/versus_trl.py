"""The time of a step: Reprise against TRL's GRPOTrainer, in turn, on the same cores.

Prints a line of JSON for each run and each workload. The last has TRL's time for a step divided by Reprise's.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from accuracy_tasks import Row, Task, bare_problems, row
from measured_run import peak_gib, steps_in, training_until
from sides import MODEL, install_both, start_trl, write_recipe

from reprise.artifacts.data.readers.word_problems import TRAIN
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.model_files import locate_model

LONG_PROMPT_TOKENS = 256
WARM_UP = 1
"""Steps that are not counted, on either side."""


def task_of(workload: str, gsm8k: list[Row], seed: int, arguments: argparse.Namespace) -> Task:
    if workload == "long":
        rows, new_tokens = [row(each["question"], each["answer"]) for each in gsm8k[:512]], 256
    else:
        rows, new_tokens = with_long_prompts(bare_problems(TRAIN)[:512], gsm8k), 24
    return Task(rows, new_tokens, WARM_UP + arguments.steps, seed=seed, prompts=arguments.prompts)


def with_long_prompts(problems: list[Row], gsm8k: list[Row]) -> list[Row]:
    """The demo's problems, which the model can sometimes solve, each behind solved ones of its own from GSM8K."""
    tokenizer, source, rows = Tokenizer(locate_model(MODEL)), random.Random(0), []
    for problem in problems:
        text = f"Question: {problem['question']}"
        while len(tokenizer.encode([text])[0]) < LONG_PROMPT_TOKENS - 64:
            example = source.choice(gsm8k)
            text = f"Question: {example['question']}\nAnswer: {example['answer']}\n\n{text}"
        rows.append(row(text, problem["answer"], "Answer the last question with a number."))
    return rows


def run_reprise(task: Task, folder: Path, overrides: list[str]) -> Row:
    # On policy, as TRL is: both then decode batches of one size, and make the same update.
    arguments = [str(write_recipe(task, folder)), "rollout.max_staleness=0", *overrides]
    run = training_until(arguments, lambda events: len(steps_in(events)) == task.steps, with_memory=True)

    def total(name: str) -> float:
        return sum(step.get(name, 0) for step in run.steps[WARM_UP:])

    tokens, seconds = total("length") * task.prompts * task.samples, total("seconds/step") - total("seconds/save")
    most = seconds * run.steps[0]["operations/peak_per_second"]
    return {
        "seconds": seconds,
        "tokens": tokens,
        "peak_gib": run.peak_gib,
        "trained_share": round(total("trained_tokens") / tokens, 2),
        "share_of_peak": {side: round(total(f"operations/{side}") / most, 2) for side in ("trainer", "generators")},
        "peak_gflops": round(run.steps[0]["operations/peak_per_second"] / 1e9),
        "phases": {name: round(total(f"seconds/{name}"), 1) for name in ("wait", "train", "sync")},
    }


def run_trl(task: Task, folder: Path, settings: Row) -> Row:
    peak = peak_gib(process := start_trl(task, folder, settings))
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)
    result = json.loads((folder / "result.json").read_text())
    sums = {name: round(sum(result[name][WARM_UP:]), 1) for name in ("seconds", "tokens", "generating_seconds")}
    return sums | {"peak_gib": peak}


def figures_of(task: Task, result: Row) -> Row:
    seconds, tokens = result.pop("seconds"), result.pop("tokens")
    steps = task.steps - WARM_UP
    return {
        "seconds_per_step": round(seconds / steps, 2),
        "samples_per_second": round(steps * task.prompts * task.samples / seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
        **result,
    }


def spread(runs: list[Row]) -> Row:
    names = ["seconds_per_step", "samples_per_second", "tokens_per_second", "peak_gib"]
    columns = {name: [run[name] for run in runs] for name in names}
    return {
        name: {"mean": round(fmean(values), 2), "min": min(values), "max": max(values)}
        for name, values in columns.items()
    }


def main(arguments: argparse.Namespace) -> None:
    install_both()
    lines = arguments.gsm8k.read_text(encoding="utf-8-sig").splitlines()
    gsm8k = [
        each | {"answer": each["answer"].split("####")[-1].strip()} for each in map(json.loads, filter(None, lines))
    ]
    sides = {
        "trl": lambda task, folder: run_trl(task, folder, arguments.trl),
        "reprise": lambda task, folder: run_reprise(task, folder, arguments.overrides),
    }
    ratios = {}
    for workload in arguments.workloads.split(","):
        runs: dict[str, list[Row]] = {side: [] for side in arguments.sides.split(",")}
        for seed in range(arguments.repeats):
            task = task_of(workload, gsm8k, seed, arguments)
            for side, so_far in list(runs.items())[:: -1 if seed % 2 else 1]:  # the machine's speed drifts
                with tempfile.TemporaryDirectory() as folder:
                    so_far.append(figures_of(task, sides[side](task, Path(folder))))
                print(json.dumps({"workload": workload, "side": side, "seed": seed, **so_far[-1]}), flush=True)
        print(json.dumps({"workload": workload, **{side: spread(each) for side, each in runs.items()}}), flush=True)
        if len(runs) == len(sides):
            theirs, ours = (fmean(run["seconds_per_step"] for run in runs[side]) for side in sides)
            ratios[workload] = round(theirs / ours, 2)
    print(json.dumps(ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="For Reprise's recipe.")
    parser.add_argument("--gsm8k", type=Path, required=True, help="A JSON Lines file of GSM8K.")
    parser.add_argument("--workloads", default="short,long")
    parser.add_argument("--sides", default="trl,reprise")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="In each run, after the warm-up.")
    parser.add_argument("--prompts", type=int, default=4, help="In each step.")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="Other settings for TRL.")
    main(parser.parse_args())
