"""The demo recipe on MAWPS: trains on a part of it, and evaluates on all the rest, without duplicates."""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path

from measured_run import measured_run

HELD_OUT_SHARE = 0.1


def distinct_rows(file: Path) -> list[str]:
    """Rows are the same if they differ only in case, spaces and punctuation."""
    rows: dict[str, str] = {}
    for line in file.read_text(encoding="utf-8").splitlines():
        rows.setdefault(re.sub(r"\W", "", json.loads(line)["input"].lower()), line)
    return list(rows.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="MAWPS as JSON Lines, with `input` and `target`")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    rows = distinct_rows(arguments.file)
    random.Random(0).shuffle(rows)
    cut = round(len(rows) * HELD_OUT_SHARE)
    with tempfile.TemporaryDirectory() as folder:
        train, held_out = Path(folder, "train.jsonl"), Path(folder, "mawps.jsonl")
        train.write_text("\n".join(rows[cut:]), encoding="utf-8")
        held_out.write_text("\n".join(rows[:cut]), encoding="utf-8")
        paths = [f"data.train.path={train}", f"eval.sets.0.path={held_out}"]
        result = measured_run(["demo", *paths, *arguments.overrides])
    print(json.dumps({"training_rows": len(rows) - cut, **result}))
