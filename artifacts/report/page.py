"""The run's report: one HTML file, without scripts, that loads nothing."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import DamagedError, read_table
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.outputs import PhaseScore, SetScore
from reprise.artifacts.formats.problems import read_problems
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.report.text import confusion_row, label_row, phase_row, score_rows
from reprise.artifacts.store.curves import steps_of
from reprise.artifacts.store.runs import REPORT, Run

_CURVES = (
    *("reward", "loss", "validation/loss", "validation/score", "length", "cut_off", "entropy", "kl"),
    *("learning_rate", "grad_norm", "staleness", "seconds/step"),
)
_WIDTH, _HEIGHT = 300, 100
_EXAMPLES_OF_A_KIND = 5
_LONGEST_TEXT = 3000
_KINDS: dict[object, str] = {
    (False, True): "Now right",
    (True, False): "Now wrong",
    (False, False): "Still wrong",
    (True, True): "Still right",
}
_F1_KINDS: dict[object, str] = {1: "Higher F1", -1: "Lower F1", 0: "The same F1"}


class Chart(NamedTuple):
    name: str
    points: list[tuple[float, float]]
    steps: tuple[int, int]
    values: tuple[float, float]


class Examples(NamedTuple):
    """The rows of one kind of change, such as "Now right", with a few of their responses before and after."""

    title: str
    rows: int
    examples: list[tuple[dict[str, Any], dict[str, Any]]]


def lasting_report(run: Run) -> Path:
    """The attempt's own copy, which no retry replaces."""
    return run.folder / "reports" / f"report-{(run.record.progress.attempt or '')[-14:]}.html"


def write_report(run: Run) -> list[Path]:
    def folder_of(stage: str) -> Path | None:
        status = run.record.progress.stages.get(stage)
        return run.folder / stage.partition(".")[0] / status.fingerprint if status and status.fingerprint else None

    summary, scored, scores = run.summary(), folder_of("evaluate"), run.record.progress.eval
    phases = [phase["name"] for phase in run.recipe.phases]
    # The last phase's stage has the plain name.
    stages = {f"Training: {name}": "train" if name == phases[-1] else f"train.{name}" for name in phases}
    trained = {title: folder_of(stage) for title, stage in (stages or {"Training": "train"}).items()}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
    )
    page = templates.get_template("page.html").render(
        run=summary,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        curves={title: list(_charts(steps_of(folder))) for title, folder in trained.items() if folder},
        scores=[row for score in scores for row in score_rows(score)],
        phases=[phase_row(PhaseScore.model_validate(each)) for each in summary["phases"]],
        labels={
            score.name: (
                [label_row(each, score.baseline is not None) for each in score.labels],
                list(map(confusion_row, score.confusions)),
            )
            for score in scores
            if score.labels
        },
        responses={each.name: _examples(scored, each) for each in scores if each.starting_model} if scored else {},
        recipe=yaml.safe_dump(run.recipe.model_dump(mode="json", exclude_defaults=True), allow_unicode=True),
        width=_WIDTH,
        height=_HEIGHT,
        longest=_LONGEST_TEXT,
    )
    for file in (files := [run.folder / REPORT, lasting_report(run)]):
        write_text(file, page)
    return files


def _shown(value: Any) -> Any:
    return without_secrets(value).encode(errors="replace").decode() if type(value) is str else value  # not markup


def _charts(events: Sequence[Event]) -> Iterator[Chart]:
    held_out = {name for event in events for name in event.values if name.endswith(("/accuracy", "/f1"))}
    for name in (*_CURVES, *sorted(held_out)):
        found = [(event.step, event.values.get(name)) for event in events]
        if points := [(step, value) for step, value in found if value is not None and math.isfinite(value)]:
            steps, values = zip(*points, strict=True)
            xs, ys = _scaled(steps, _WIDTH), [round(_HEIGHT - y, 1) for y in _scaled(values, _HEIGHT)]
            yield Chart(name, list(zip(xs, ys, strict=True)), (steps[0], steps[-1]), (min(values), max(values)))


def _scaled(values: Sequence[float], size: int) -> list[float]:
    low, high = min(values), max(values)
    return [round(size * ((value - low) / (high - low) if high > low else 0.5), 1) for value in values]


def _examples(folder: Path, score: SetScore) -> list[Examples]:
    try:
        before, after = (_first_responses(folder / name) for name in (score.baseline_responses, score.answers))
    except DamagedError:
        return []
    pairs = list(zip(before, after, strict=True))
    titles, kind_of = (_F1_KINDS, _direction) if score.metric == "f1" else (_KINDS, _both)
    kinds = {
        title: [(old, new) for old, new in pairs if kind_of(old["score"], new["score"]) == kind]
        for kind, title in titles.items()
    }
    return [Examples(title, len(found), found[:_EXAMPLES_OF_A_KIND]) for title, found in kinds.items() if found]


def _both(old: float | None, new: float | None) -> object:
    return old, new


def _direction(old: float | None, new: float | None) -> object:
    return None if old is None or new is None else (new > old) - (new < old)


def _first_responses(file: Path) -> list[dict[str, Any]]:
    problems, table = read_problems(file), read_table(file).select(["prompt", "answer", "response", "reward"])
    firsts = table.take([problem[0].place for problem in problems]).to_pylist()
    return [row | {"score": problem[0].score} for row, problem in zip(firsts, problems, strict=True)]
