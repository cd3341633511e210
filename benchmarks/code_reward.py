"""The code reward on HumanEval: its verdicts on the reference solutions and on empty bodies, and programs per second.

The yardstick, in the same run, is a new Python process for each solution with its tests, with no sandbox.
Only the file's own reference solutions run that way.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reprise.artifacts.data.parsing.code_tests import as_gold, tests_in
from reprise.artifacts.data.parsing.columns import KNOWN_NAMES
from reprise.artifacts.data.readers.records import read_records
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.grader import Grader


def timed(passes: Callable[[Any], bool], programs: list[Any]) -> dict[str, float]:
    """One at a time. The processor's time is that of this process and of all that it has started."""
    start, before = time.monotonic(), sum(os.times()[:4])
    passed = sum(map(passes, programs))
    seconds, processor = time.monotonic() - start, sum(os.times()[:4]) - before
    return {
        "passed": passed,
        "per_second": round(len(programs) / seconds, 1),
        "per_cpu_second": round(len(programs) / processor, 1),
    }


def passes_without_a_sandbox(row: dict[str, str]) -> bool:
    script = f"{row['prompt']}{row['canonical_solution']}\n{row['test']}\ncheck({row['entry_point']})"
    return not subprocess.run([sys.executable, "-S", "-c", script], stdout=subprocess.DEVNULL, check=False).returncode


async def on_all_cores(submissions: list[Submission], cores: int) -> dict[str, float]:
    async with Grader(Reward(name="code", workers=cores), start_seconds=60) as grader:
        await asyncio.gather(*map(grader.grade, submissions[: 4 * cores]))  # starts the workers
        start = time.monotonic()
        grades = await asyncio.gather(*map(grader.grade, submissions))
        rate = len(grades) / (time.monotonic() - start) / cores
    return {"cores": cores, "passed": sum(each.right for each in grades), "per_second_and_core": round(rate, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="HumanEval.jsonl.gz")
    rows = [each.columns for each in read_records(str(parser.parse_args().file), KNOWN_NAMES)]
    solved = [Submission(row["canonical_solution"], as_gold(tests_in(row))) for row in rows]
    reward = CompositeReward(Reward(name="code"))

    def passes(submission: Submission) -> bool:
        return reward.grade(submission).right

    sandboxed, bare = timed(passes, solved), timed(passes_without_a_sandbox, rows)
    result = {
        "rows": len(rows),
        "reference_solutions": sandboxed,
        "without_a_sandbox": bare,
        "cpu_time_ratio": round(bare["per_cpu_second"] / sandboxed["per_cpu_second"], 2),
        "empty_bodies": timed(passes, [each._replace(response="    pass") for each in solved]),
        "through_the_grader": asyncio.run(on_all_cores(solved, len(os.sched_getaffinity(0)))),
        "load_average": round(os.getloadavg()[0], 1),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
