"""What the doctor's job is asked to examine, and what it finds."""

from collections import defaultdict
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from reprise.artifacts.files.documents import Document
from reprise.artifacts.formats.outputs import Output
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.pool import Pool

CheckState = Literal["passed", "warning", "failed", "skipped"]
REPORT = "report.json"
_NAMED_PLACES = 8


class KnownGood(BaseModel):
    versions: dict[str, str]
    digest: str
    exact: bool
    """Reprise installed just these versions, so another is damage and not a choice."""


class ModelFiles(BaseModel):
    folder: Path
    sizes: dict[str, int]


class GeneratorCheck(BaseModel):
    backend: str
    architecture: str


class DoctorJob(Document):
    pool: Pool
    devices: int
    known_good: KnownGood
    shared: Path
    """A folder of the workspace, through which each node and the flow exchange a token."""
    workspace: Path | None = None
    token: str
    model: ModelFiles | None
    precision: Precision | Literal["auto"] | None = None
    """In which each rank checks attention. None leaves that out."""
    generator: GeneratorCheck | None = None


class Check(Output):
    name: str
    state: CheckState
    detail: str
    node: str | None = None
    rank: int | None = None

    def at(self, node: str | None, rank: int | None = None) -> "Check":
        return self.model_copy(update={"node": node, "rank": rank})


class CheckedDevice(Output):
    id: str
    name: str
    model: str | None
    memory_gib: float | None
    free_gib: float | None
    healthy: bool
    node: str | None = None
    rank: int | None = None


class Report(Document, Output):
    accelerator: str
    devices: list[CheckedDevice] = []
    checks: list[Check] = []
    bandwidth: dict[str, float] = {}
    """By collective, in GB/s: the whole buffer over the slowest rank's time."""
    replies: dict[str, Path] = {}
    """The file that each node wrote for the flow to read."""

    def findings(self, state: CheckState) -> list[str]:
        """A line for each thing that was found, however many ranks found it."""
        places: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(dict)
        for check in self.checks:
            if check.state == state:
                nodes = places[check.name, check.detail]
                if check.node:
                    nodes.setdefault(check.node, []).extend([] if check.rank is None else [check.rank])
        return [f"{name}{_where(nodes)}: {detail}" for (name, detail), nodes in places.items()]


def _where(nodes: dict[str, list[int]]) -> str:
    def place(node: str, ranks: list[int]) -> str:
        return f"node {node}" + (f", rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else "")

    named = [place(node, ranks) for node, ranks in nodes.items()]
    if len(named) > _NAMED_PLACES:
        named[_NAMED_PLACES:] = [f"{len(named) - _NAMED_PLACES} more"]
    return f" on {' and '.join(named)}" if named else ""
