"""Reprise against TRL's GRPOTrainer, in turn, on the same cores. It takes about an hour on two.

Prints a line of JSON for each run and each workload. The last has TRL's time for a step divided by Reprise's.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from measured_run import peak_gib, steps_in, training_until
from uv import find_uv_bin

from reprise.artifacts.data.readers.word_problems import HELD_OUT, TRAIN, word_problems
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.model_files import locate_model
from reprise.artifacts.formats.events import Event
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import find_accelerator
from reprise.engines.images.sources import OWN_SOURCES, uv_environment
from reprise.engines.rollout.prompt_order import PromptOrder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_PROMPT_TOKENS = 256
WARM_UP = 1
"""Steps that are not counted, on either side."""
CPU = find_accelerator("cpu")
# The last two are for Reprise's reward, which both sides use.
TRL_PACKAGES = ["trl==1.20.0", "torch==2.13.0", "math-verify==0.9.0", "pydantic"]
# The fastest of those that docs/performance.md lists.
TRL_SETTINGS = {
    "dtype": "float32",  # as Reprise's master weights are. In bfloat16, most updates would be rounded away
    "bf16": CPU.fastest_precision() == "bfloat16",
    "attn_implementation": "sdpa",
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 8,
    "optim": "adamw_torch_fused",
}
Row = dict[str, Any]


@dataclass(frozen=True)
class Task:
    rows: list[Row]
    new_tokens: int
    steps: int
    seed: int
    prompts: int
    samples: int = 8
    learning_rate: float = 1e-6
    held_out: list[Row] = field(default_factory=list)
    """If there are any, they are scored `every` so many steps, until the `target` is reached."""
    every: int = 2
    target: float = 0.4


def row(question: str, answer: str, system: str | None = None) -> Row:
    before = [{"role": "system", "content": system}] if system else []
    return {"prompt": [*before, {"role": "user", "content": question}], "answer": answer}


def bare_problems(name: str) -> list[Row]:
    """With the result alone as the answer."""
    return [each | {"answer": each["answer"].rpartition(" ")[2]} for each in word_problems(name)]


def task_of(workload: str, gsm8k: list[Row], seed: int, arguments: argparse.Namespace) -> Task:
    steps, prompts = WARM_UP + arguments.steps, arguments.prompts
    if workload == "long":
        return Task([row(each["question"], each["answer"]) for each in gsm8k[:512]], 256, steps, seed, prompts)
    if workload == "short":
        return Task(with_long_prompts(bare_problems(TRAIN)[:512], gsm8k), 24, steps, seed, prompts)
    train, held_out = ([row(**each, system="Answer briefly.") for each in bare_problems(n)] for n in (TRAIN, HELD_OUT))
    return Task(train, 24, 20, seed, prompts, learning_rate=5e-5, held_out=held_out[:64])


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
    for name, rows in [("train", task.rows), ("test", task.held_out or [row("What is 1 + 1?", "2")])]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    recipe = {
        "seed": task.seed,
        "model": {"path": MODEL},
        "data": {"train": {"path": "train.jsonl"}},
        "train": {"steps": task.steps, "micro_batch_tokens": 1024, "optimizer": {"learning_rate": task.learning_rate}},
        "rollout": {"prompts": task.prompts, "samples": task.samples, "max_new_tokens": task.new_tokens},
        "eval": {"sets": [{"path": "test.jsonl"}], "early_baseline": False},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe, indent=1))

    def scores(events: list[Event]) -> list[Event]:
        return [each for each in events if "eval/test/accuracy" in each.values]

    def is_enough(events: list[Event]) -> bool:
        if task.held_out:
            return any(each.values["eval/test/accuracy"] >= task.target for each in scores(events))
        return len(steps_in(events)) == task.steps

    checks = [f"eval.every={task.every}"] if task.held_out else []
    # On policy, as TRL is: both then decode batches of one size, and make the same update.
    run = training_until([str(folder / "recipe.yaml"), "rollout.max_staleness=0", *checks, *overrides], is_enough)

    def total(name: str) -> float:
        return sum(step.get(name, 0) for step in run.steps[WARM_UP:])

    tokens, seconds = total("length") * task.prompts * task.samples, total("seconds/step") - total("seconds/save")
    most = seconds * run.steps[0]["operations/peak_per_second"]
    return {
        "seconds": seconds,
        "tokens": tokens,
        "peak_gib": run.peak_gib,
        "accuracies": [[e.step, e.values["eval/test/accuracy"], e.time - run.ready] for e in scores(run.events)],
        "trained_share": round(total("trained_tokens") / tokens, 2),
        "share_of_peak": {side: round(total(f"operations/{side}") / most, 2) for side in ("trainer", "generators")},
        "peak_gflops": round(run.steps[0]["operations/peak_per_second"] / 1e9),
        "phases": {name: round(total(f"seconds/{name}"), 1) for name in ("wait", "train", "sync")},
    }


def run_trl(task: Task, folder: Path, settings: Row) -> Row:
    order = PromptOrder(len(task.rows), task.seed)
    rows = [task.rows[order.row_of(index)] for index in range(task.steps * task.prompts)]
    given = asdict(task) | {"rows": rows, "model": str(locate_model(MODEL)), "settings": TRL_SETTINGS | settings}
    (folder / "task.json").write_text(json.dumps(given))
    # It gets the same threads and the same tuning of the allocator.
    variables = {name: value for name, value in CPU.environment(1).items() if name != "TORCHDYNAMO_DISABLE"}
    variables |= {"PYTHONPATH": str(Path(__file__).parents[1] / "src"), "HF_HUB_OFFLINE": "1"}
    command = [trl_python(), Path(__file__).with_name("trl_side.py"), folder / "task.json", folder / "result.json"]
    process = psutil.Popen(command, stdout=sys.stderr, env=os.environ | variables | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    peak = peak_gib(process)
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, command)
    result = json.loads((folder / "result.json").read_text())
    sums = {name: round(sum(result[name][WARM_UP:]), 1) for name in ("seconds", "tokens", "generating_seconds")}
    return result | sums | {"peak_gib": peak}


def trl_python() -> Path:
    folder = Workspace.from_environment().root / "benchmarks" / "trl"
    python, uv, variables = folder / "bin" / "python", find_uv_bin(), uv_environment(os.environ)
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--no-project", "--python", sys.executable, folder], check=True)
    if not variables.keys() & set(OWN_SOURCES):  # the default index's torch is built for CUDA, and is gigabytes larger
        variables["UV_TORCH_BACKEND"] = "cpu"
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *TRL_PACKAGES]
    subprocess.run(install, check=True, env=variables)
    return python


def figures_of(task: Task, result: Row) -> Row:
    """A run that never reaches the target has null for its time."""
    seconds, tokens, accuracies = (result.pop(name) for name in ("seconds", "tokens", "accuracies"))
    if task.held_out:
        reached = next((round(at, 1) for _, accuracy, at in accuracies if accuracy >= task.target), None)
        curve = {step: round(accuracy, 3) for step, accuracy, _ in accuracies}
        return {"seconds_to_target": reached, "peak_gib": result["peak_gib"], "accuracies": curve}
    steps = task.steps - WARM_UP
    return {
        "seconds_per_step": round(seconds / steps, 2),
        "samples_per_second": round(steps * task.prompts * task.samples / seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
        **result,
    }


def spread(runs: list[Row]) -> Row:
    names = ["seconds_per_step", "samples_per_second", "tokens_per_second", "seconds_to_target", "peak_gib"]
    columns = {name: [run[name] for run in runs] for name in names if name in runs[0]}
    return {
        name: values if None in values else {"mean": round(fmean(values), 2), "min": min(values), "max": max(values)}
        for name, values in columns.items()
    }


def main(arguments: argparse.Namespace) -> None:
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
        if workload != "accuracy" and len(runs) == len(sides):
            theirs, ours = (fmean(run["seconds_per_step"] for run in runs[side]) for side in sides)
            ratios[workload] = round(theirs / ours, 2)
    print(json.dumps(ratios))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="For Reprise's recipe.")
    parser.add_argument("--gsm8k", type=Path, required=True, help="A JSON Lines file of GSM8K.")
    parser.add_argument("--workloads", default="short,long,accuracy")
    parser.add_argument("--sides", default="trl,reprise")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="In each run of `short` and `long`, after the warm-up.")
    parser.add_argument("--prompts", type=int, default=4, help="In each step.")
    parser.add_argument("--trl", type=json.loads, default={}, metavar="JSON", help="Other settings for TRL.")
    main(parser.parse_args())
