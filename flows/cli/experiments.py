"""`reprise compare` and `samples`: they read what runs have stored, and take no devices."""

import json
import math
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import replacing
from reprise.artifacts.files.documents import write_batches
from reprise.artifacts.formats.differences import Differences
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.report.differences import difference_tables
from reprise.artifacts.report.examples import transcript
from reprise.artifacts.report.samples_page import MOST_RESPONSES, write_samples_page
from reprise.artifacts.report.text import printable, shortened
from reprise.artifacts.store.results import phase_of
from reprise.artifacts.store.runs import Run
from reprise.artifacts.store.samples import SHOWN, Query, Range, StoredSamples
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.cli.outcome import Outcome
from reprise.flows.runtime.labels import CHAMPION
from reprise.flows.runtime.summaries import table_lines

_FORMATS = (".jsonl", ".parquet", ".html")
_RESPONSES_SHOWN = 10


def compare(arguments: Namespace) -> Outcome:
    from reprise.tasks.base.differences import differences_of

    workspace, names = Workspace.from_environment(), [arguments.first, arguments.second]
    if not arguments.second:
        names = [CHAMPION, arguments.first]
    runs = [None if name == CHAMPION else workspace.find_result(name) for name in names]
    if not (named := runs[0] or runs[1]):
        raise InputError("Name the run to compare with the champion.")
    first, second = (run or _champions_run(named, workspace) for run in runs)
    found = differences_of(first, second, workspace, _at_least(0, arguments.examples, "--examples"))
    return Outcome(found.model_dump(mode="json"), "\n".join(_difference_lines(found, first, second)))


def _champions_run(other: Run, workspace: Workspace) -> Run:
    """If that run made the champion, it is the run of the champion before."""
    from reprise.flows.servers.registry_access import registry_held

    name = other.record.recipe.registered_name
    with registry_held(workspace, "name the champion") as server:
        from reprise.artifacts.tracking.registry import PREVIOUS, RUN, Registry

        versions = [Registry(server, name).aliased(alias) for alias in (CHAMPION, PREVIOUS)]
    for version in filter(None, versions):
        if (run := version.tags.get(RUN)) and run != other.id:
            return workspace.find_run(run)
    raise InputError(f"`{name}` has had no champion from another run. Name two runs.")


def _difference_lines(found: Differences, first: Run, second: Run) -> Iterator[str]:
    for letter, run in (("A", first), ("B", second)):
        yield f"{letter}: run {run.id} {printable(run.record.name or '')}".rstrip()
    if not (found.changed or found.data or found.code or found.software):
        yield "\nTheir settings, data, code, model and software are the same."
    for title, rows in difference_tables(found).items():
        yield from table_lines(title, rows)
    if found.code:
        yield f"\nYour functions\n{printable(found.code)}"
    for paired in found.eval:
        for title, problems in (("Won", paired.won_problems), ("Lost", paired.lost_problems)):
            for each in problems:
                yield f"\n{title} by B on {paired.name}"
                sides = {
                    f"{side} ({score:.2g})": text
                    for side, score, text in zip("AB", each.scores, each.responses, strict=True)
                }
                yield from _labelled({"prompt": each.prompt, "gold": each.answer, **sides})


def samples(arguments: Namespace) -> Outcome:
    run = Workspace.from_environment().find_result(arguments.run)
    stored = stored_samples(run, arguments.phase, arguments.set)
    if arguments.source and arguments.source not in stored.sources:
        raise InputError(f"No row has the source `{arguments.source}`. There are: {', '.join(stored.sources[:20])}.")
    others = {name: getattr(arguments, name) for name in ("source", "label", "text", "row", "failed")}
    query = Query(range_of(arguments.steps, "--steps"), range_of(arguments.reward, "--reward"), **others)
    limit = None if arguments.limit is None else _at_least(1, arguments.limit, "--limit")
    if arguments.output:
        data, text = _export(stored, query, limit, Path(arguments.output), run, arguments.force)
    else:
        found = list(stored.matches(query))
        total, limit = sum(len(each) for _, each in found), limit or _RESPONSES_SHOWN
        rows = list(islice((row for file, each in found for row in _rows(stored.rows(file, each["place"]))), limit))
        more = f"These are the first {len(rows)} of {total:,}. --limit shows more." if len(rows) < total else ""
        data = {"total": total, "samples": rows}
        text = "\n".join([*_sample_lines(rows), f"\n{more or f'{total} response(s) match.'}"]).strip()
    damaged = "\n".join(f"{file} is damaged, and was passed over." for file in sorted(stored.damaged))
    return Outcome({"run": run.id, **data}, text, damaged)


def stored_samples(run: Run, phase: str | None, held_out: str | None = None) -> StoredSamples:
    if not (stored := StoredSamples(phase_of(run, phase), held_out)).files:
        raise InputError(
            f"Run {run.id} has no such responses. SFT generates none, and `reprise gc` removes those of old runs' "
            "training. `reprise samples --set NAME` shows a held-out set's, and --phase those of another phase."
        )
    return stored


def range_of(text: str | None, flag: str) -> Range | None:
    if text is None:
        return None
    low, colon, high = text.partition(":")
    try:
        ends = float(low or -math.inf), float((high if colon else low) or math.inf)
        if ends[0] <= ends[1]:
            return ends
    except ValueError:
        pass
    raise InputError(f"{flag} is `{text}`. Give a number, or a range such as 10:20, 10: or :20.")


def _at_least(least: int, value: int, flag: str) -> int:
    if value < least:
        raise InputError(f"{flag} is {value}. Give {least} or more.")
    return value


def _export(
    stored: StoredSamples, query: Query, limit: int | None, file: Path, run: Run, may_replace: bool
) -> tuple[dict[str, Any], str]:
    if file.suffix not in _FORMATS:
        raise InputError(f"Cannot write {file}: its name must end in {', '.join(_FORMATS)}.")
    if file.exists() and not may_replace:
        raise InputError(f"{file} exists. Name another file, or replace it with --force.")
    written = 0

    def tables() -> Iterator[pa.Table]:
        nonlocal written
        for step_file, found in stored.matches(query):
            if written == limit:
                return
            table = stored.rows(step_file, found["place"][: limit and limit - written])
            written += len(table)
            yield table

    try:
        if file.suffix == ".html":
            selection, total = stored.selection(query, limit or MOST_RESPONSES)
            write_samples_page(file, run.id, selection, total)
            written = len(selection)
        elif file.suffix == ".parquet":
            write_batches((batch for table in tables() for batch in table.to_batches()), SHOWN, file, 1 << 16)
        else:
            with replacing(file) as draft, draft.open("w", encoding="utf-8") as lines:
                lines.writelines(
                    json.dumps(row, ensure_ascii=False) + "\n" for table in tables() for row in _rows(table)
                )
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Name another place.") from None
    return {"file": str(file.absolute()), "written": written}, f"{written:,} response(s) are in {file}."


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for row in table.to_pylist():
        episode = row["conversations"]
        yield row | {"reward_parts": dict(row["reward_parts"] or ()), "conversations": episode and json.loads(episode)}


def _sample_lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    group = None
    for row in rows:
        if group != (group := (row["step"], row["group"])):
            yield f"\nStep {row['step']}, row {row['row']}, {printable(row['source'] or 'no source')}, {row['kind']}"
            yield from _labelled({"prompt": row["prompt"], "gold": row["answer"]})
        facts = ["no reward" if row["reward"] is None else f"reward {row['reward']:.3g}"]
        facts += [f"{name} {score:.3g}" for name, score in row["reward_parts"].items()]
        yield "  - " + ", ".join([*facts, *["right"] * bool(row["right"]), *["cut off"] * bool(row["cut_off"])])
        said = transcript(json.dumps(row["conversations"])) if row["conversations"] else [("response", row["response"])]
        for title, text in [*said, *[("error", row["error"])] * bool(row["error"])]:
            yield from _labelled({title: text}, indent=4)


def _labelled(texts: dict[str, str | None], indent: int = 2) -> Iterator[str]:
    for title, text in texts.items():
        lines = printable(shortened(text or "")).replace("\n", "\n" + " " * (indent + 2))
        yield f"{' ' * indent}{printable(without_secrets(title))}: {lines}"
