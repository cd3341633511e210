"""How long queries and the report's page take on many stored responses, against reading the same files whole.

Usage: python -m benchmarks.samples FOLDER [--responses N]
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.rollouts import TRAINED, SampleFiles, to_table
from reprise.artifacts.report.gaming import gaming_signs
from reprise.artifacts.report.samples_page import MOST_RESPONSES, write_samples_page
from reprise.artifacts.store.results import phase_of
from reprise.artifacts.store.samples import Query, StoredSamples
from tests.flows.stored_runs import prompt, sample, stored_run

_PROMPTS, _GROUPS, _SAMPLES, _WORDS = 20_000, 125, 8, 150


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty folder, with room for 1 GB for each million responses")
    parser.add_argument("--responses", type=int, default=1_000_000)
    arguments, chance = parser.parse_args(), random.Random(0)
    run = stored_run(arguments.folder, "large", prompts=[prompt(row, source="ab"[row % 2]) for row in range(_PROMPTS)])
    words, size = [f"w{number}" for number in range(5000)], _GROUPS * _SAMPLES
    texts = [" ".join(chance.choices(words, k=_WORDS)) for _ in range(size)]
    batch = to_table([sample(0, text, chance.randint(0, 1)) for text in texts])
    for step in range(arguments.responses // size):
        groups = [step * _GROUPS + index // _SAMPLES for index in range(size)]
        own = batch.set_column(0, "group", pa.array(groups)).set_column(
            1, "row", pa.array(n % _PROMPTS for n in groups)
        )
        SampleFiles(run.folder / "train/f").write(TRAINED, step + 1, own)

    phase, page = phase_of(run, None), arguments.folder / "samples.html"

    def count(query: Query) -> Callable[[], object]:
        return lambda: sum(len(found) for _, found in StoredSamples(phase).matches(query))

    cases = {
        "read every file whole": lambda: sum(len(read_table(each.path)) for each in StoredSamples(phase).files),
        "by reward and source": count(Query(reward=(1, 1), source="b")),
        "by text": count(Query(text="W12 W3")),
        "the page": lambda: write_samples_page(page, run.id, *StoredSamples(phase).selection(Query(), MOST_RESPONSES)),
        "signs of a gamed reward": lambda: gaming_signs(phase),
    }
    seconds = {}
    for name, case in cases.items():
        start = time.perf_counter()
        case()
        seconds[name] = time.perf_counter() - start
        print(f"{name:25} {seconds[name]:6.1f} s  {seconds[name] / next(iter(seconds.values())):5.2f}", flush=True)
    print(f"the page has {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
