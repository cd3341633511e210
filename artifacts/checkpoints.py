"""Checkpoint folders: they appear whole, say what they hold, and only the newest stay."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from reprise.artifacts.documents import DamagedError, Document
from reprise.artifacts.files import files_under
from reprise.artifacts.recipe.schema import Precision

_STATE = "state.json"


class Probe(BaseModel):
    """What the trainer's weights make of a fixed text. Whoever receives the weights must agree."""

    token_ids: list[int]
    logprobs: list[float]
    """Of each token but the first."""


class CheckpointState(Document):
    step: int
    """Also the weight version, and it fixes the position in the data."""
    lineage: str
    precision: Precision
    probe: Probe
    sizes: dict[str, int] = {}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: CheckpointState

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        if not (folder / _STATE).is_file():
            raise DamagedError(f"The checkpoint {folder} has no {_STATE}.")
        state = CheckpointState.read(folder / _STATE)
        for name, size in state.sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise DamagedError(f"The checkpoint {folder} is damaged: {name} is missing or incomplete.")
        return cls(folder, state)


class Checkpoints:
    """The checkpoints of one train stage's folder."""

    def __init__(self, stage_folder: Path) -> None:
        self._root = stage_folder / "checkpoints"

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:06d}"

    def folders(self) -> list[Path]:
        return sorted(self._root.glob("step-*"))

    def begin(self) -> Path:
        """An empty folder for the ranks to write to."""
        draft = self._root / "unfinished"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        return draft

    def commit(self, draft: Path, state: CheckpointState, keep: int) -> None:
        sizes = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files_under(draft)}
        state.model_copy(update={"sizes": sizes}).write(draft / _STATE)
        final = self.folder(state.step)
        # A checkpoint of this step or a later one is one that the resume passed over.
        for damaged in self.folders():
            if damaged >= final:
                shutil.rmtree(damaged)
        draft.rename(final)
        for old in self.folders()[:-keep]:
            shutil.rmtree(old)


def newest_checkpoint(
    stage_folders: Iterable[Path], lineage: str, last_step: int
) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint to go on from, and a warning for each damaged one that was passed over."""
    usable, warnings = [], []
    for stage_folder in stage_folders:
        for folder in Checkpoints(stage_folder).folders():
            try:
                checkpoint = Checkpoint.open(folder)
            except DamagedError as error:
                warnings.append(f"{error} It is passed over.")
                continue
            if checkpoint.state.lineage == lineage and checkpoint.state.step <= last_step:
                usable.append(checkpoint)
    return max(usable, key=lambda each: each.state.step, default=None), warnings
