"""The train job's own resident memory over 200 steps, in MiB: the mean of each 25 steps."""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from measured_run import DEMOS_RL, measured_run, steps_of

SETTINGS = ["train.steps=200", "train.save_every=20", "rollout.max_staleness=2", "data.system_prompt=null"]
STEPS_IN_A_MEAN = 25


def memory(folder: Path) -> dict[str, Any]:
    sizes = [step["driver_memory_mib"] for step in steps_of(folder)]
    starts = range(0, len(sizes), STEPS_IN_A_MEAN)
    return {"driver_mib": [round(fmean(sizes[start : start + STEPS_IN_A_MEAN]), 1) for start in starts]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a tiny model's folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    print(
        json.dumps(
            measured_run(
                [*DEMOS_RL, f"model.path={arguments.model.absolute()}", *SETTINGS, *arguments.overrides], memory
            )
        )
    )
