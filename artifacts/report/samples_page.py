"""A page to browse stored responses: one HTML file that loads nothing, and sets users' text only as text."""

import base64
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.report.examples import transcript
from reprise.artifacts.report.text import shortened

PAGE, TABLE = "samples.html", "samples.json"
MOST_RESPONSES = 2000
"""A page has a selection of about so many, so that it opens at once however many are stored."""
_MOST_IN_MLFLOW = 200
_IN_MLFLOW = ("step", "group", "source", "prompt", "response", "answer", "reward", "right")


def write_samples_page(file: Path, run: str, samples: pa.Table, total: int) -> None:
    script = Path(__file__).with_name("samples.js").read_text("utf-8")
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template(PAGE).render(
        run=run,
        total=total,
        samples=list(map(_for_the_page, samples.to_pylist())),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(file, page)


def write_samples_table(file: Path, samples: pa.Table) -> None:
    """In the form that MLflow shows as a table, and that `mlflow.load_table` reads."""
    first = samples.sort_by([("row", "ascending"), ("step", "ascending")]).slice(0, _MOST_IN_MLFLOW)
    rows = [list(map(_plain, row.values())) for row in first.select(_IN_MLFLOW).to_pylist()]
    write_text(file, json.dumps({"columns": _IN_MLFLOW, "data": rows}))


def _for_the_page(row: dict[str, Any]) -> dict[str, Any]:
    episode, parts = row.pop("conversations"), row.pop("reward_parts") or ()
    return {name: _plain(value) for name, value in row.items()} | {
        "parts": [[without_secrets(name), _plain(score)] for name, score in parts],
        "messages": [list(map(shortened, message)) for message in transcript(episode)] if episode else [],
    }


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return shortened(value) if isinstance(value, str) else value
