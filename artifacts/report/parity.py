"""A comparison's verdict, as text and as a plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from reprise.artifacts.files.atomic import replacing
from reprise.artifacts.formats.parity import SIDES, Finding, ParityVerdict, word_for

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curves = Sequence[Sequence[float]]
_SIDE_COLOURS = ("#2563b8", "#d97706")
_VERDICT_COLOURS = {True: "#1a7f37", False: "#a3271f", None: "#56616f"}
_MARGINS_SHOWN = 3


def finding_rows(verdict: ParityVerdict) -> list[dict[str, str]]:
    def shown(value: float | None, form: str) -> str:
        return "none" if value is None else format(value, form)

    return [
        {
            "measure": each.name,
            "first": shown(each.first, ".4g"),
            "second": shown(each.second, ".4g"),
            "difference": shown(each.difference, "+.2g"),
            "90% interval": "" if each.low is None else f"{each.low:+.2g} to {each.high:+.2g}",
            "margin": f"{each.margin:g}",
            "finding": word_for(each.alike),
        }
        for each in verdict.findings
    ]


def describe_verdict(verdict: ParityVerdict) -> str:
    lines = [f"Parity: {verdict.word}"]
    for name, side in zip(SIDES, (verdict.first, verdict.second), strict=True):
        set_up = "".join(f", {key}={value}" for key, value in side.set_up.items() if value is not None)
        lines.append(f"  {name:6}  seeds {' '.join(map(str, side.seeds))}{set_up}")
    rows = finding_rows(verdict)
    rows.insert(0, {column: column for column in rows[0]})
    widths = {column: max(len(row[column]) for row in rows) for column in rows[0]}
    table = ["".join(f"  {cell:{widths[column]}}" for column, cell in row.items()).rstrip() for row in rows]
    when = "before" if verdict.margins_precede_runs else "after"
    return "\n".join([*lines, "", *table, "", *verdict.notes, f"The margins were stored {when} the runs were made."])


def draw_verdict(verdict: ParityVerdict, rewards: Sequence[Curves], file: Path) -> None:
    """`rewards` has each side's runs, by step."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(f"Parity: {verdict.word}", color=_VERDICT_COLOURS[verdict.alike])
    curves, intervals = figure.subplots(1, 2)
    for name, colour, style, runs in zip(SIDES, _SIDE_COLOURS, ("-", "--"), rewards, strict=True):
        for number, run in enumerate(runs):
            curves.plot(range(1, len(run) + 1), run, style, color=colour, lw=1, label=None if number else name)
    curves.set(xlabel="step", ylabel="reward", title="Each seed's reward")
    curves.legend()
    _draw_findings(intervals, verdict.findings)
    with replacing(file) as draft:
        figure.savefig(draft, format="png", dpi=100)


def _draw_findings(axes: "Axes", findings: Sequence[Finding]) -> None:
    """Differences are drawn in units of their margin. An arrow stands for a difference beyond the edge."""
    axes.axvspan(-1, 1, color="#e6f2ea")
    for row, each in enumerate(findings):
        colour = _VERDICT_COLOURS[each.alike]
        if each.low is not None and each.high is not None:
            axes.hlines(row, each.low / each.margin, each.high / each.margin, color=colour, lw=2)
        if each.difference is not None:
            place = max(-_MARGINS_SHOWN, min(_MARGINS_SHOWN, each.difference / each.margin))
            axes.plot(place, row, {-_MARGINS_SHOWN * 1.0: "<", _MARGINS_SHOWN: ">"}.get(place, "o"), color=colour)
    axes.set_yticks(range(len(findings)), [f"{each.name} (±{each.margin:g})" for each in findings])
    edge = _MARGINS_SHOWN + 0.15
    axes.set(xlim=(-edge, edge), ylim=(len(findings) - 0.5, -0.5))
    axes.set(xlabel="second minus first, in margins", title="Differences, with 90% intervals")
