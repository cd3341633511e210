"""Results as text for a terminal. `--json` prints the same facts as an object."""

import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from reprise.artifacts.formats.outputs import PhaseScore, SetScore, Usage
from reprise.artifacts.formats.sweeps import Sweep
from reprise.artifacts.report.text import (
    confusion_row,
    label_row,
    phase_row,
    printable,
    score_rows,
    trial_rows,
    usage_rows,
)
from reprise.artifacts.store.runs import Fork

Summary = dict[str, Any]
_LABELS_SHOWN, _NOTE_SHOWN = 3, 60


def describe_run(summary: Summary) -> str:
    return "\n".join(_run_lines(summary))


def _run_lines(summary: Summary) -> Iterator[str]:
    is_rehearsal = summary["kind"] == "rehearsal"
    yield f"{'Rehearsal' if is_rehearsal else 'Run'} {summary['run']}: {summary['state']}"
    if labels := _labels(summary):
        yield labels
    if summary["note"]:
        yield printable(summary["note"])
    if summary["flow_has_gone"] and summary["state"] == "running":
        yield f"Its command was killed, but its job runs on, at step {summary['step']}. Repeat it to attach."
    width = max([9, *map(len, summary["stages"])])
    for name, stage in summary["stages"].items():
        took = "" if stage["state"] in ("skipped", "running") else f"{stage['seconds']:5.0f} s"
        state = "reused" if stage["reused"] else stage["state"]
        yield f"  {name:{width}} {state:10} {took:7}  {'' if is_rehearsal else stage['reason'] or ''}".rstrip()
    if is_rehearsal:  # its scores and its model are of no use
        yield from _finding_lines(summary)
        return
    if summary["skipped_because"]:
        yield f"\n{summary['skipped_because']}"
    if summary["sweep"]:
        yield from table_lines("Trials, by their best validation score", trial_rows(Sweep(**summary["sweep"])))
    for score in summary["eval"]:
        yield from _score_lines(SetScore.model_validate(score))
    phases = [phase_row(PhaseScore.model_validate(each)) for each in summary["phases"]]
    yield from table_lines("What each phase added, with 95% intervals", phases)
    yield from table_lines("Usage", usage_rows({stage: Usage(**each) for stage, each in summary["usage"].items()}))
    for warning in summary["warnings"]:
        yield f"Warning: {warning}"
    if signs := summary["gaming_signs"]:
        yield f"\nThe reward may be gamed. Read some responses: {command_name()} samples {summary['run']}"
        yield from (f"  {printable(sign)}" for sign in signs)
    if summary["trial"] and summary["state"] == "completed":
        chosen = summary["sweep"]["winner"] if summary["sweep"] else summary["run"]
        yield f"\nA trial registers no model. To send it through the gate: {command_name()} promote {chosen}"
    if verdict := summary["verdict"]:
        version = f"version {verdict['version']} of {verdict['name']}"
        yield (f"\nPromoted: {version} is the champion." if verdict["promoted"] else f"\nNot promoted: {version}.")
        yield from (f"  {reason}" for reason in verdict["reasons"])
    if summary["model"]:
        yield f"\nModel: {summary['model']}"
    if summary["report"]:
        yield f"Report: {summary['report']}"


def _finding_lines(summary: Summary) -> Iterator[str]:
    for title, key in (("Warnings", "warnings"), ("Proved", "proved"), ("Not proved", "not_proved")):
        if lines := summary.get(key):
            yield f"\n{title}:"
            yield from (f"  - {line}" for line in lines)
    yield f"\nFolder: {summary['dir']}"


def _score_lines(score: SetScore) -> Iterator[str]:
    rows = score_rows(score)
    yield f"\n{rows[0]['set']}, with 95% intervals"
    columns = [name for name in ("before", "score", "gain") if name in rows[0]]
    heading = [{"measure": "", "before": "before", "score": "after", "gain": "paired gain"}] * (len(columns) > 1)
    width = max(9, *(len(row["measure"]) for row in rows))
    for row in heading + rows:
        yield f"  {row['measure']:{width}} {' '.join(f'{row[name]:25}' for name in columns)}".rstrip()
    worst = [label_row(each, score.baseline is not None) for each in score.labels[:_LABELS_SHOWN] if each.accuracy < 1]
    yield from table_lines(f"The worst of its {len(score.labels)} labels", worst)
    yield from table_lines("Its most common confusions", list(map(confusion_row, score.confusions[:_LABELS_SHOWN])))


def table_lines(title: str, rows: Sequence[dict[str, str]]) -> Iterator[str]:
    if rows:
        yield f"\n{title}"
        rows = [{name: printable(" ".join(text.splitlines())) for name, text in row.items()} for row in rows]
        widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
        for row in [{name: name for name in widths}, *rows]:
            yield "".join(f"  {row[name]:{width}}" for name, width in widths.items()).rstrip()


def describe_failure(summary: Summary) -> str:
    failure = summary["failure"]
    lines = [f"The {failure['stage']} stage failed." if failure["stage"] else "The run failed.", failure["message"]]
    if failure["log"]:
        lines.append(f"Log: {failure['log']}")
    again = "rehearse again" if summary["kind"] == "rehearsal" else f"{command_name()} retry {summary['run']}"
    return "\n".join([*lines, f"{'To resume' if summary['flow_has_gone'] else 'Once that is fixed'}: {again}"])


def describe_runs(summaries: list[Summary]) -> str:
    rows = [
        f"{each['run']}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(each['created']))}  "
        f"{each['state']:10} step {each['step']:<6} {_remark(each):9} "
        f"{each['series'] or ('' if each['kind'] == 'pipeline' else each['kind'])} {_labels(each)}".rstrip()
        for each in summaries
    ]
    return "\n".join(rows) or "No runs yet."


def run_row(summary: Summary) -> dict[str, str]:
    total = sum((Usage(**each) for each in summary["usage"].values()), Usage())
    return {
        "run": summary["run"],
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(summary["created"])),
        "state": _remark(summary) or summary["state"],
        "step": str(summary["step"]),
        "scores": ", ".join(f"{each['name']} {each['accuracy']:.1%}" for each in summary["eval"]),
        "device-hours": f"{total.device_hours:.2f}",
        "about": " ".join(filter(None, [summary["series"], _labels(summary), (summary["note"] or "")[:_NOTE_SHOWN]])),
    }


def _labels(summary: Summary) -> str:
    tags = [f"{key}={value}" if value else key for key, value in summary["tags"].items()]
    fork = [f"forked from {Fork(**summary['fork']).title}"] if summary["fork"] else []
    marks = ", ".join([*["trial"] * summary["trial"], *fork, *tags])
    return printable(" ".join(filter(None, [summary["name"], marks and f"[{marks}]"])))


def _remark(summary: Summary) -> str:
    return "promoted" if summary["promoted"] else "no flow" if summary["flow_has_gone"] else ""


def command_name() -> str:
    """How the user calls this program: `make demo` leaves it off the PATH."""
    return "reprise" if shutil.which("reprise") else shlex.quote(sys.argv[0])
