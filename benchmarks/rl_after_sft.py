"""Whether RL adds to SFT, and adds more than further SFT does in the same time. The last line is JSON.

Worked solutions are scarcer than answers: SFT has SVAMP's equations, and RL has MAWPS, which has only results.
Each seed is one run. Its retries replace the second phase, so all arms go on from the same SFT model.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import yaml
from scipy import stats

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.problems import mean_scores, read_problems

Settings = dict[str, Any]
PROBLEMS = {"path": "problems.jsonl"}
WORKED = {"path": "worked.jsonl", "response_column": "working"}


def sft(name: str, data: Settings, **train: float) -> Settings:
    optimizer = {"learning_rate": 2e-4, "warmup_steps": 3}
    return {
        "name": name,
        "algorithm": {"name": "sft"},
        "data": {"train": data},
        "train": {**train, "optimizer": optimizer},
    }


def arms(minutes: float) -> dict[str, Settings]:
    return {
        "rl": {
            "name": "rl",
            "train": {"max_minutes": minutes, "optimizer": {"learning_rate": 5e-5, "decay": "linear"}},
            "rollout": {"prompts": 8, "samples": 8, "max_new_tokens": 32},
        },
        "more_sft": sft("more_sft", WORKED, max_minutes=minutes),
        "sft_on_answers": sft("sft_on_answers", PROBLEMS, max_minutes=minutes),
    }


def write_task(folder: Path, svamp: Path, mawps: Path, held_out: str) -> None:
    def plain(text: object) -> str:
        return re.sub(r"\.0\b", "", str(text))

    worked = [
        {
            "question": f"{row['Body'].rstrip('.')}. {row['Question']}",
            "working": f"{plain(row['Equation']).removeprefix('( ').removesuffix(' )')} = {plain(row['Answer'])}",
            "answer": plain(row["Answer"]),
        }
        for row in json.loads(svamp.read_text(encoding="utf-8"))
    ]
    distinct: dict[str, Settings] = {}
    for row in map(json.loads, mawps.read_text(encoding="utf-8").splitlines()):
        problem = {"question": row["input"], "answer": plain(row["target"])}
        distinct.setdefault(re.sub(r"\W", "", row["input"].lower()), problem)
    problems = [distinct[key] for key in sorted(distinct)]
    np.random.default_rng(0).shuffle(problems)
    parts = {"test": problems[:400], "validation": problems[400:600], "problems": problems[600:], "worked": worked}
    for name, rows in parts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    recipe = {
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"train": PROBLEMS, "system_prompt": "Answer briefly."},
        "phases": [sft("sft", WORKED, steps=30)],
        "eval": {"sets": [{"path": f"{held_out}.jsonl"}], "max_new_tokens": 256},
        "rollout": {"cache_tokens": 32768},
        "promote": {"name": "rl-after-sft"},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def reprise(folder: Path, *arguments: str) -> Settings:
    command = [str(Path(sys.executable).with_name("reprise")), *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)


def outcome(summary: Settings, stage: str, suffix: str = "") -> Settings:
    file = Path(
        summary["dir"],
        "evaluate",
        summary["stages"][stage]["fingerprint"],
        f"{summary['eval'][0]['name']}{suffix}.parquet",
    )
    table = read_table(file)
    return {
        "scores": mean_scores(read_problems(file), if_failed=0),
        "cut_off": fmean(table["cut_off"].to_pylist()),
        "tokens": fmean(map(len, table["response_ids"].to_pylist())),
    }


def gain(ours: list[Settings], theirs: list[Settings]) -> Settings:
    """Two 95% intervals of the mean gain: over the problems, each averaged over the seeds, and over the seeds."""
    gains = np.array([each["scores"] for each in ours]) - np.array([each["scores"] for each in theirs])

    def interval(values: np.ndarray) -> list[float] | None:
        return (
            [round(end, 4) for end in stats.ttest_1samp(values, 0).confidence_interval()] if len(values) > 1 else None
        )

    return {
        "mean": round(gains.mean(), 4),
        "over_problems": interval(gains.mean(0)),
        "over_seeds": interval(gains.mean(1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("svamp", type=Path)
    parser.add_argument("mawps", type=Path)
    parser.add_argument("--folder", type=Path, required=True, help="where the data and the recipe are written")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--minutes", type=float, default=2.5, help="of each arm's second phase")
    parser.add_argument("--arms", default=",".join(arms(1)))
    parser.add_argument("--held-out", choices=["test", "validation"], default="test", help="tune on the second alone")
    arguments = parser.parse_args()
    folder, results = arguments.folder, dict[str, list[Settings]]()
    folder.mkdir(parents=True, exist_ok=True)
    write_task(folder, arguments.svamp, arguments.mawps, arguments.held_out)
    for seed in arguments.seeds.split(","):
        command = ["run", "recipe.yaml", f"seed={seed}"]
        for arm in arguments.arms.split(","):
            # Each has a name of its own in the registry, so that no champion has to be scored.
            changes = [f"phases.1={json.dumps(arms(arguments.minutes)[arm])}", f"promote.name={arm}-{seed}"]
            summary = reprise(folder, *command, *changes)
            found = {arm: outcome(summary, "evaluate") | {"steps": summary["step"]}}
            if command[0] == "run":
                found |= {"start": outcome(summary, "evaluate", ".baseline"), "sft": outcome(summary, "evaluate.sft")}
            for name, own in found.items():
                results.setdefault(name, []).append(own)
                figures = {key: round(value, 3) for key, value in own.items() if key != "scores"}
                print(
                    json.dumps({"seed": int(seed), "arm": name, "accuracy": fmean(own["scores"]), **figures}),
                    flush=True,
                )
            command = ["retry", summary["run"]]
    print(json.dumps({f"rl_over_{name}": gain(results["rl"], own) for name, own in results.items() if name != "rl"}))


if __name__ == "__main__":
    main()
