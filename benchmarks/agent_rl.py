"""What RL adds to SFT in the shipped recipe `directory`, and how the use of the tool changes. The last line is JSON.

Each seed is one run. The arm `more_sft` is a retry of that run, whose second phase is SFT again.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import fmean

from rl_after_sft import Settings, gain, reprise

from reprise.artifacts.data.readers.staff_directory import HELD_OUT, VALIDATION, staff_directory
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.rollouts import Sample, from_table

MORE_SFT = {
    "name": "more_sft",
    "algorithm": {"name": "sft"},
    "data": {"train": {"path": "builtin:directory/demonstrations"}},
    "train": {"steps": 32, "batch_size": 4, "optimizer": {"learning_rate": 1e-4, "warmup_steps": 2}},
}
QUERIES = ("right_surname", "other_surname", "full_name", "other_query", "no_call")


def queries_of(sample: Sample) -> list[object]:
    messages = [message for branch in json.loads(sample.conversations or "[]") for message in branch]
    return [call["function"]["arguments"].get("query") for each in messages for call in each.get("tool_calls") or ()]


def kind_of(queries: list[object], row: Settings) -> str:
    """Of an episode's first query."""
    if not queries:
        return "no_call"
    if (query := str(queries[0])) in row["rooms"]:
        return "right_surname" if str(row["rooms"][query]) == row["answer"] else "other_surname"
    return "full_name" if query in row["question"] and query.partition(" ")[2] in row["rooms"] else "other_query"


def outcome(summary: Settings, stage: str, rows: list[Settings], suffix: str = "") -> Settings:
    folder = Path(summary["dir"], "evaluate", summary["stages"][stage]["fingerprint"])
    samples = from_table(read_table(folder / f"{summary['eval'][0]['name']}{suffix}.parquet"))
    samples.sort(key=lambda each: each.row)
    queries = list(map(queries_of, samples))
    kinds = Counter(kind_of(own, row) for own, row in zip(queries, rows, strict=True))
    return {
        "scores": [float(each.right) for each in samples],
        "accuracy": fmean(each.right for each in samples),
        "calls": fmean(map(len, queries)),
        **{kind: kinds[kind] / len(samples) for kind in QUERIES},
        "tokens": fmean(len(each.logprobs) for each in samples),
        "cut_off": fmean(each.cut_off for each in samples),
        "failed": fmean(each.reward is None for each in samples),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of the recipe")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--validation", action="store_true", help="scores the validation set: tune on that alone")
    parser.add_argument("--more-sft", action="store_true", help="adds that arm")
    arguments = parser.parse_args()
    name, results = VALIDATION if arguments.validation else HELD_OUT, dict[str, list[Settings]]()
    rows, runs = staff_directory(name), dict[str, str]()

    def note(seed: str, arm: str, own: Settings) -> None:
        results.setdefault(arm, []).append(own)
        figures = {key: round(value, 3) for key, value in own.items() if key != "scores"}
        print(json.dumps({"seed": int(seed), "arm": arm, **figures}), flush=True)

    for seed in arguments.seeds.split(","):
        # Each has a name of its own in the registry, so that no champion has to be scored.
        changes = [f"seed={seed}", f"eval.sets.0.path={name}", f"promote.name=directory-{seed}", *arguments.overrides]
        summary = reprise(Path.cwd(), "run", "directory", *changes)
        runs[seed] = summary["run"]
        note(seed, "start", outcome(summary, "evaluate", rows, ".baseline"))
        note(seed, "sft", outcome(summary, "evaluate.sft", rows))
        note(seed, "rl", outcome(summary, "evaluate", rows))
    for seed, run in runs.items() if arguments.more_sft else ():
        changes = [f"phases.1={json.dumps(MORE_SFT)}", f"promote.name=directory-sft-{seed}"]
        note(seed, "more_sft", outcome(reprise(Path.cwd(), "retry", run, *changes), "evaluate", rows))
    print(json.dumps({f"rl_over_{arm}": gain(results["rl"], own) for arm, own in results.items() if arm != "rl"}))


if __name__ == "__main__":
    main()
