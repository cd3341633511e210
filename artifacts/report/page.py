"""The run's report: one HTML file, without scripts, that loads nothing."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jinja2
import yaml

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.formats.differences import AGAINST_THE_CHAMPION, Differences
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.manifests import LOGS
from reprise.artifacts.formats.outputs import PhaseScore
from reprise.artifacts.formats.problems import Metric
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.report import examples, samples_page
from reprise.artifacts.report.differences import difference_tables
from reprise.artifacts.report.text import (
    confusion_row,
    label_row,
    phase_row,
    score_rows,
    shortened,
    trial_rows,
    usage_rows,
)
from reprise.artifacts.store.curves import steps_of
from reprise.artifacts.store.results import phases_of
from reprise.artifacts.store.runs import REPORT, Run
from reprise.artifacts.store.samples import Query, StoredSamples

_CURVES = (
    *("reward", "reward_unselected", "loss", "validation/loss", "validation/score", "length", "cut_off"),
    *("entropy", "kl", "learning_rate", "grad_norm", "staleness", "seconds/step"),
)
_WIDTH, _HEIGHT = 300, 100


class Chart(NamedTuple):
    name: str
    points: list[tuple[float, float]]
    steps: tuple[int, int]
    values: tuple[float, float]


def lasting_report(run: Run) -> Path:
    """The attempt's own copy, which no retry replaces."""
    return run.folder / "reports" / f"report-{(run.record.progress.attempt or '')[-14:]}.html"


def write_report(run: Run) -> list[Path]:
    summary, scored, scores = run.summary(), phases_of(run)[-1].folder("evaluate"), run.record.progress.eval
    trained = {f"Training: {each.name}" if each.name else "Training": each.folder("train") for each in phases_of(run)}
    browsable, differences = _write_samples(run), _against_the_champion(run)
    samples = {title: examples.training_files(folder) for title, folder in trained.items() if folder}
    episodes = {title: examples.training_episodes(folder) for title, folder in trained.items() if folder}
    for score in scores:
        if scored and score.starting_model:
            samples[f"{score.name}, before"] = [scored / score.baseline_responses]
            samples[f"{score.name}, after"] = [scored / score.answers]
        elif scored:
            samples[score.name] = [scored / score.answers]
            episodes[score.name] = examples.best_and_worst(scored / score.answers)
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
        responses={each.name: examples.changes(scored, each) for each in scores if scored and each.starting_model},
        episodes=episodes,
        failures={title: examples.failures(files) for title, files in samples.items()},
        transcript=examples.transcript,
        shortened=shortened,
        usage=usage_rows(run.record.progress.usage),
        trials=trial_rows(run.record.sweep) if run.record.sweep else [],
        fork=run.record.fork,
        samples_page=samples_page.PAGE if browsable else None,
        differences=differences,
        difference_tables=difference_tables(differences) if differences else {},
        recipe=yaml.safe_dump(run.recipe.model_dump(mode="json", exclude_defaults=True), allow_unicode=True),
        width=_WIDTH,
        height=_HEIGHT,
    )
    for file in (files := [run.folder / REPORT, lasting_report(run)]):
        write_text(file, page)
    return files + browsable


def _shown(value: Any) -> Any:
    return without_secrets(value).encode(errors="replace").decode() if type(value) is str else value  # not markup


def _against_the_champion(run: Run) -> Differences | None:
    folder = phases_of(run)[-1].folder("promote")
    with suppress(FileNotFoundError, DamagedError):
        return Differences.read(folder / LOGS / AGAINST_THE_CHAMPION) if folder else None
    return None


def _write_samples(run: Run) -> list[Path]:
    """Those of the last phase that has generated any."""
    for phase in reversed(phases_of(run)):
        selection, total = StoredSamples(phase).selection(Query(), samples_page.MOST_RESPONSES)
        if total:
            samples_page.write_samples_page(page := run.folder / samples_page.PAGE, run.id, selection, total)
            samples_page.write_samples_table(table := run.folder / samples_page.TABLE, selection)
            return [page, table]
    return []


def _held_out_curves(events: Sequence[Event]) -> list[str]:
    """For each set, its accuracy if that was logged every time, and otherwise its mean score."""
    logged = Counter(name for event in events for name in event.values if name.startswith("eval/"))
    sets = sorted({name.rpartition("/")[0] for name in logged})
    return [max((f"{each}/{metric}" for metric in get_args(Metric)), key=logged.__getitem__) for each in sets]


def _charts(events: Sequence[Event]) -> Iterator[Chart]:
    for name in (*_CURVES, *_held_out_curves(events)):
        found = [(event.step, event.values.get(name)) for event in events]
        if points := [(step, value) for step, value in found if value is not None and math.isfinite(value)]:
            steps, values = zip(*points, strict=True)
            xs, ys = _scaled(steps, _WIDTH), [round(_HEIGHT - y, 1) for y in _scaled(values, _HEIGHT)]
            yield Chart(name, list(zip(xs, ys, strict=True)), (steps[0], steps[-1]), (min(values), max(values)))


def _scaled(values: Sequence[float], size: int) -> list[float]:
    low, high = min(values), max(values)
    return [round(size * ((value - low) / (high - low) if high > low else 0.5), 1) for value in values]
