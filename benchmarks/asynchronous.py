"""Asynchronous training against staleness 0, on responses of very uneven length: a line of JSON for each run.

The last line has the ratios, in generated tokens that are trained per second, since lengths change as a run learns.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Any

from measured_run import DEMOS_RL, measured_run, steps_of

from reprise.artifacts.files.documents import read_table

WORKLOAD = [
    "train.steps=12",
    "rollout.max_new_tokens=192",
    "rollout.cache_tokens=16384",
    "train.optimizer.learning_rate=1e-5",
]
# The first steps fill the pipeline and the last ones drain it, which a long run hardly feels.
EDGE_STEPS = 2


def steady_figures(folder: Path) -> dict[str, Any]:
    steps = steps_of(folder)[EDGE_STEPS:-EDGE_STEPS]
    files = sorted(folder.glob("rollouts/*.parquet"))[EDGE_STEPS:-EDGE_STEPS]
    lengths = [len(ids) for file in files for ids in read_table(file)["response_ids"].to_pylist()]
    seconds = sum(step["seconds/step"] for step in steps)

    def share(name: str) -> float:
        return round(sum(step[name] * step["seconds/step"] for step in steps) / seconds, 3)

    return {
        "seconds_per_step": round(seconds / len(steps), 1),
        "tokens_per_second": round(sum(lengths) / seconds, 1),
        "trainer_idle": share("idle/trainer"),
        "generator_idle": share("idle/generators"),
        "sync_share": round(sum(step["seconds/sync"] for step in steps) / seconds, 3),
        "staleness": round(fmean(step["staleness"] for step in steps), 2),
        "length": {"median": median(lengths), "p90": quantiles(lengths, n=10)[-1], "longest": max(lengths)},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--staleness", type=int, default=2)
    arguments = parser.parse_args()
    ways = {
        "asynchronous": [f"rollout.max_staleness={arguments.staleness}"],
        "fixed_cores": ["rollout.max_staleness=0", "pool.fixed_cores=true"],
        "all_cores": ["rollout.max_staleness=0"],
    }
    rates: dict[str, list[float]] = {way: [] for way in ways}
    for seed in arguments.seeds.split(","):
        for way, settings in ways.items():
            result = measured_run(
                [*DEMOS_RL, f"seed={seed}", *WORKLOAD, *settings, *arguments.overrides], steady_figures
            )
            rates[way].append(result["tokens_per_second"])
            print(json.dumps({"way": way, "seed": int(seed), **result}), flush=True)
    ours = fmean(rates.pop("asynchronous"))
    print(json.dumps({way: round(ours / fmean(theirs), 2) for way, theirs in rates.items()}))
