"""The math reward on published data: agreement with labels, every gold as its own answer, and speed.

Without a file: how much sooner rewards that wait are done when they run many at a time.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from aiohttp import web

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.grader import Grader
from reprise.engines.rewards.registry import refused_answers

Pair = tuple[str, str]
TOWERS = ("9^9^9^9", "9^{9^{9^9}}", "(10^{9})!", r"\sum_{n=1}^{10^{9}} n^n")
WAIT_SECONDS, WAITING_RESPONSES = 0.2, 128
WAITS = f"import asyncio\nasync def score(response): return await asyncio.sleep({WAIT_SECONDS}, 1)"


def graded(pairs: list[Pair], *overrides: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.jsonl")
        file.write_text("\n".join(json.dumps({"response": response, "answer": gold}) for response, gold in pairs))
        command = [str(Path(sys.executable).with_name("reprise")), "grade", str(file), "--json", *overrides]
        start = time.monotonic()
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    return {**result, "seconds": round(time.monotonic() - start, 1)}


def compared(pairs: list[Pair], labels: list[bool]) -> dict[str, Any]:
    result = graded(pairs)
    differing = [
        {"row": row, "label": label, "answer": gold, "taken": taken, "end": response[-120:]}
        for row, ((response, gold), label, right, taken) in enumerate(
            zip(pairs, labels, result["right"], result["final_answers"], strict=True)
        )
        if right != label
    ]
    return {**{key: result[key] for key in ("rows", "correct", "failed", "seconds")}, "disagreements": differing}


def labelled_solutions(file: Path) -> tuple[list[Pair], list[bool]]:
    pairs, labels = [], []
    for row in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
        for model in (value for value in row.values() if isinstance(value, dict)):
            pairs.append((model["solution"], row["ground_truth"].rpartition("A:")[2].strip()))
            labels.append(model["is_correct"])
    return pairs, labels


def check_golds(file: Path) -> dict[str, Any]:
    """A gold equals itself as text, so it is also set against other golds, and against its worked solution."""
    rows = pq.read_table(file).to_pylist()
    golds = [row["reward_model"]["ground_truth"] for row in rows]
    distinct = sorted(set(golds))
    others = [(rf"\boxed{{{one}}}", other) for one, other in pairwise(distinct)]
    result = {
        "refused": sorted(refused_answers(Reward(), "", distinct)),
        "own_box": compared([(rf"\boxed{{{gold}}}", gold) for gold in golds], [True] * len(golds)),
        "own_line": compared([(f"Answer: {gold}", gold) for gold in golds], [True] * len(golds)),
        "next_gold": compared(others, [False] * len(others)),
    }
    if "solution" in rows[0]["extra_info"]:
        solutions = [(row["extra_info"]["solution"], gold) for row, gold in zip(rows, golds, strict=True)]
        result["own_solution"] = compared(solutions, [True] * len(golds))
    return result


def speed(pairs: list[Pair]) -> dict[str, int]:
    """Responses a second on one core, which the grader and its worker share."""
    submissions = [Submission(*pair) for pair in pairs]

    async def through_a_worker() -> float:
        async with Grader(Reward(workers=1), 60) as grader:
            start = time.monotonic()
            for submission in submissions:
                await grader.grade(submission)
            return time.monotonic() - start

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    scorer, start = CompositeReward(Reward()), time.monotonic()
    for submission in submissions:
        scorer.grade(submission)
    seconds = {"in_process": time.monotonic() - start, "through_a_worker": asyncio.run(through_a_worker())}
    os.sched_setaffinity(0, cores)
    return {name: round(len(pairs) / each) for name, each in seconds.items()}


def seconds_to_check(golds: list[str]) -> float:
    start = time.monotonic()
    refused_answers(Reward(), "", golds)
    return round(time.monotonic() - start, 2)


def towers() -> dict[str, Any]:
    results = {each: graded([(rf"\boxed{{{each}}}", "7")], "reward.timeout_seconds=5") for each in ("8", *TOWERS)}
    return {each: {"score": result["scores"][0], "seconds": result["seconds"]} for each, result in results.items()}


async def waiting(function: Path) -> dict[str, Any]:
    """With one response for each of the two workers, and with the default `reward.concurrency`."""

    async def reply(_: web.Request) -> web.Response:
        await asyncio.sleep(WAIT_SECONDS)
        return web.json_response({"score": 1, "choices": [{"message": {"content": '{"score": 10}'}}]})

    async def seconds(reward: Reward) -> float:
        async with Grader(reward, 60) as grader:
            start = time.monotonic()
            grades = await asyncio.gather(*(grader.grade(Submission(str(n), "")) for n in range(WAITING_RESPONSES)))
            assert all(each.reward == 1 for each in grades)
            return time.monotonic() - start

    application, results = web.Application(), {}
    application.router.add_post("/{route:.*}", reply)
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    rewards: dict[str, dict[str, Any]] = {
        "async_function": {"name": f"{function}:score"},
        "http": {"name": "http", "url": url},
        "judge": {"name": "judge", "url": url, "rubric": "Be fair."},
    }
    for name, settings in rewards.items():
        few, many = await seconds(Reward(**settings, concurrency=2)), await seconds(Reward(**settings))
        results[name] = {"two_at_a_time": round(few, 2), "default": round(many, 2), "ratio": round(few / many, 1)}
    await runner.cleanup()
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path, nargs="?", help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument("golds", type=Path, nargs="*", help="Parquet files in verl's schema")
    arguments = parser.parse_args()
    if not arguments.solutions:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "waits.py").write_text(WAITS)
            print(json.dumps(asyncio.run(waiting(Path(scratch, "waits.py"))), indent=1))
        sys.exit()
    solutions, labels = labelled_solutions(arguments.solutions)
    numbers = random.Random(0).sample(range(10**7), 500_000)
    report = {
        "labelled": compared(solutions, labels),
        "golds": {file.name: check_golds(file) for file in arguments.golds},
        "per_second": {
            "boxed_numbers": speed([(rf"So it is \boxed{{{n}}}.", str(n + n % 2)) for n in numbers[:20_000]]),
            "solutions": speed(solutions),
        },
        "seconds_to_check": {
            "500000_integers": seconds_to_check([str(n) for n in numbers]),
            "100000_fractions": seconds_to_check([rf"\frac{{{n}}}{{7}}" for n in numbers[:100_000]]),
        },
        "towers": towers(),
    }
    print(json.dumps(report, indent=1))
