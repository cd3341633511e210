"""Times `reprise plan` from the start of its process to its end, with and without its searches.

Run it with the control plane's Python. Prints a line of JSON for each question, and fails if one takes too long.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

LIMIT_SECONDS = 2
QUESTIONS = ["", "pool.memory_gib=12", "--devices=7", "--devices=1024", "--devices=1000 pool.memory_gib=8"]


def seconds(recipe: str, model: Path, question: str) -> float:
    command = [Path(sys.executable).with_name("reprise"), "plan", recipe, f"model.path={model}", *question.split()]
    start = time.monotonic()
    ended = subprocess.run([*command, "--json"], capture_output=True, text=True)
    if not json.loads(ended.stdout).get("parameters"):
        sys.exit(f"There is no plan: {ended.stdout}")
    return round(time.monotonic() - start, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="RECIPE=FOLDER", help="The folder has the model's config.")
    jobs = [each.partition("=") for each in parser.parse_args().jobs]
    slowest = 0.0
    for question in QUESTIONS:
        times = {recipe: seconds(recipe, Path(folder).absolute(), question) for recipe, _, folder in jobs}
        print(json.dumps({"question": question, "seconds": times}), flush=True)
        slowest = max(slowest, *times.values())
    sys.exit(0 if slowest <= LIMIT_SECONDS else f"A plan took {slowest} s.")
