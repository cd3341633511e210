"""What a run has used, by stage: device-hours, tokens and cost. The jobs' logs say it, so a crash hides none."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pyarrow.compute as pc

from reprise.artifacts.files.documents import DamagedError, open_table, reading
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.manifests import LOGS
from reprise.artifacts.formats.outputs import Usage
from reprise.artifacts.store.runs import Run


def usage_of(run: Run, devices: int) -> dict[str, Usage]:
    """Every job of every attempt counts, with all the pool's devices. A result that another run has made does not."""
    titles = {(name.partition(".")[0], each.fingerprint): name for name, each in run.record.progress.stages.items()}
    usage, price = defaultdict[str, Usage](Usage), run.record.recipe.pool.price
    for spec in sorted(run.folder.glob(f"*/*/{LOGS}/attempt-*/{Attempt(Path()).spec}")):
        attempt, folder = Attempt(spec.parent), spec.parents[2]
        if folder.relative_to(run.folder).as_posix() in run.record.reused_from:
            continue
        title = titles.get((folder.parent.name, folder.name), folder.parent.name)
        events = attempt.events.read_new()
        times = [event.time for event in events] + [
            file.stat().st_mtime for file in (spec, attempt.log) if file.exists()
        ]
        hours = devices * (max(times) - min(times)) / 3600
        steps = [event.values for event in events if event.kind == "metrics"]
        generated = sum((each["tokens_per_second"] or 0) * each["seconds/step"] for each in steps if "reward" in each)
        usage[title] += Usage(
            device_hours=hours,
            generated_tokens=round(generated) + (_held_out_tokens(folder) if attempt.folder.name.endswith("-1") else 0),
            trained_tokens=round(sum(each.get("trained_tokens") or 0 for each in steps)),
            cost=None if price is None else price * hours,
        )
    return {title: usage[title] for title in sorted(usage, key=["pool", *titles.values(), *usage].index)}


def _held_out_tokens(stage_folder: Path) -> int:
    """Those of an evaluation's own model. The starting model's responses are shared among runs."""
    if stage_folder.parent.name == "train":
        return 0  # the steps' throughput has them
    tokens = 0
    for file in stage_folder.glob("*.parquet"):
        with suppress(DamagedError), reading(file):
            if not file.name.endswith(".baseline.parquet"):
                tokens += pc.sum(pc.list_value_length(open_table(file).read(["logprobs"])["logprobs"])).as_py() or 0
    return tokens
