"""Time and memory of `reprise data check`, and of tokenising and drawing prompts.

python benchmarks/data.py SAMPLE [--rows N ...] [--formats F ...] [--model MODEL]

SAMPLE is a JSON Lines file of `question` and `answer`, such as GSM8K's. Its rows are repeated, each made distinct.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FORMATS = ["jsonl", "jsonl.gz", "json", "csv", "parquet", "verl.parquet"]
CLI = "import sys; from reprise.flows.cli import main; sys.exit(main())"
WRITE = """
import sys
from pathlib import Path
from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.data.tokens.prompts import write_prompt_batches
from reprise.artifacts.data.sets.row_sets import RowSet
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.files.model_files import locate_tokenizer
from reprise.artifacts.recipe.sections.data import Data
from reprise.artifacts.store.workspace import Workspace
data = Data(train={"path": sys.argv[1]})
tokenising = DatasetTokenizer(locate_tokenizer(sys.argv[2]), data, Workspace.from_environment())
prompts = RowSet("train", [read_dataset(data.sources[0])]).prompts(tokenising, Path(sys.argv[3]).parent)
write_prompt_batches((batch for _, batch in prompts), Path(sys.argv[3]))
"""
DRAW = """
import sys
from pathlib import Path
from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.engines.rollout.prompt_order import PromptOrder
prompts = read_prompts(Path(sys.argv[1]))
order = PromptOrder(len(prompts), seed=0)
prompts.longest()
for prompt_index in range(1000):
    prompts[order.row_of(prompt_index)]
"""


def rows_like(sample: Path, count: int) -> Iterator[dict[str, str]]:
    originals = [json.loads(line) for line in sample.read_text().splitlines()]
    for number, row in enumerate(islice(cycle(originals), count)):
        yield {"question": f"{number}. {row['question']}", "answer": row["answer"]}


def as_verl(number: int, row: dict[str, str]) -> dict[str, object]:
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": row["question"]}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": row["answer"].rpartition("#### ")[2]},
        "extra_info": {"split": "train", "index": number},
    }


def write(rows: Iterator[dict], file: Path) -> None:
    if file.suffix == ".parquet":
        if file.name.endswith("verl.parquet"):
            rows = (as_verl(number, row) for number, row in enumerate(rows))
        table = pa.Table.from_pylist(list(islice(rows, 20_000)))
        with pq.ParquetWriter(file, table.schema) as writer:
            while table.num_rows:
                writer.write_table(table)
                table = pa.Table.from_pylist(list(islice(rows, 20_000)))
        return
    plain = file.with_name(file.name.removesuffix(".gz"))
    with plain.open("w", newline="") as out:
        if plain.suffix == ".csv":
            table = csv.DictWriter(out, ["question", "answer"])
            table.writeheader()
            table.writerows(rows)
        elif plain.suffix == ".json":
            out.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
            out.write("]")
        else:
            out.writelines(json.dumps(row) + "\n" for row in rows)
    if plain != file:
        subprocess.run(["gzip", "-1", plain], check=True)


def measure(what: str, code: str, *arguments: object) -> None:
    start = time.monotonic()
    child = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{what} failed")
    seconds, cpu = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    print(f"{what}: {seconds:.1f} s, {cpu:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB at most", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 2_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--model", help="also tokenise, twice, and draw prompts as training does")
    arguments = parser.parse_args()
    for kind in arguments.formats:
        for count in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["REPRISE_HOME"] = folder
                file, prompts = Path(folder, f"rows.{kind}"), Path(folder, "prompts.parquet")
                write(rows_like(arguments.sample, count), file)
                measure(f"{kind}, {count:,} rows, {file.stat().st_size / 1e6:.0f} MB", CLI, "data", "check", file)
                if arguments.model:
                    for what in ("  with tokens", "  with cached tokens"):
                        measure(what, CLI, "data", "check", file, "--model", arguments.model)
                    measure("  reading, and writing the prompts", WRITE, file, arguments.model, prompts)
                    measure("  opening them, and 1,000 draws", DRAW, prompts)


if __name__ == "__main__":
    main()
