"""Two runs' differences as titled tables, for the terminal and for the report."""

from collections.abc import Iterator
from typing import Any

from reprise.artifacts.formats.differences import DataChange, Differences, Pair, RowCounts

Table = list[dict[str, str]]
_MOST_PARTS = 10


def difference_tables(found: Differences) -> dict[str, Table]:
    """Those that have rows. A is the first run, and B the second."""
    tables = {
        "Settings": _pairs("key", found.settings),
        "Data": [row for change in found.data for row in _data_rows(change)],
        "Model and software": _pairs("part", found.software),
        "Results on the problems that both had, with 95% intervals": [
            {
                "set": each.name + " (other conditions)" * (not each.same_conditions),
                "problems": str(each.problems),
                "A": f"{each.scores[0]:.1%}",
                "B": f"{each.scores[1]:.1%}",
                "paired gain": f"{each.scores[1] - each.scores[0]:+.1%} ({each.low:+.1%} to {each.high:+.1%})",
                "won": str(each.won),
                "lost": str(each.lost),
                "tokens": "{:.0f} to {:.0f}".format(*each.lengths),
                "cut off": "{:.0%} to {:.0%}".format(*each.cut_off),
            }
            for each in found.eval
        ],
        "Sets with no problem in common": [{"set": name} for name in found.unpaired],
        "Usage": _pairs("total", {name.replace("_", " "): pair for name, pair in found.usage.items() if any(pair)}),
    }
    return {title: rows for title, rows in tables.items() if rows}


def _pairs(title: str, pairs: dict[str, Pair]) -> Table:
    return [{title: name, "A": _value(first), "B": _value(second)} for name, (first, second) in pairs.items()]


def _value(value: Any) -> str:
    return "null" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _data_rows(change: DataChange) -> Iterator[dict[str, str]]:
    def row(title: str, counts: RowCounts, rows: str = "") -> dict[str, str]:
        return {"set": title, "rows": rows, **{name: str(getattr(counts, name)) for name in RowCounts.model_fields}}

    yield row(change.name, change, "{} to {}".format(*change.rows))
    for kind, parts in (("source", change.by_source if len(change.by_source) > 1 else {}), ("label", change.by_label)):
        largest = sorted(parts.items(), key=lambda each: -sum(each[1].model_dump().values()))
        yield from (row(f"  {kind} {name}", counts) for name, counts in largest[:_MOST_PARTS])
