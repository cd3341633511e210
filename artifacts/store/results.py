"""Where the stages of a run's latest attempt have left their results, for whoever reads them afterwards."""

from pathlib import Path
from typing import NamedTuple

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.manifests import MANIFEST, Manifest
from reprise.artifacts.formats.outputs import Inputs
from reprise.artifacts.store.runs import Run


class PhaseResults(NamedTuple):
    run: Run
    name: str
    """Empty in a recipe without phases."""
    is_last: bool

    def folder(self, stage: str) -> Path | None:
        """None if the stage has not begun. The last phase's stages have the plain names."""
        status = self.run.record.progress.stages.get(stage if self.is_last else f"{stage}.{self.name}")
        return self.run.folder / stage / status.fingerprint if status and status.fingerprint else None

    def manifest(self, stage: str) -> Manifest | None:
        folder = self.folder(stage)
        return Manifest.read(folder / MANIFEST) if folder and (folder / MANIFEST).exists() else None

    @property
    def inputs(self) -> Inputs | None:
        return Inputs.model_validate(manifest.output) if (manifest := self.manifest("check")) else None

    @property
    def has_labels(self) -> bool:
        return bool((inputs := self.inputs) and inputs.train.labels)

    def prompt_files(self) -> dict[str, Path]:
        """The checked rows, as `train`, `validation/NAME` and `eval/NAME`."""
        inputs, folder = self.inputs, self.folder("check")
        if not (inputs and folder):
            return {}
        sets = {f"validation/{each.name}": each for each in inputs.validation}
        sets |= {f"eval/{each.name}": each for each in inputs.eval}
        return {name: folder / each.file for name, each in ({"train": inputs.train} | sets).items() if each.file}


def phases_of(run: Run) -> list[PhaseResults]:
    names = [each["name"] for each in run.record.recipe.phases] or [""]
    return [PhaseResults(run, name, name == names[-1]) for name in names]


def phase_of(run: Run, name: str | None) -> PhaseResults:
    """By default, the last that has begun to train."""
    phases = phases_of(run)
    if name is None:
        return next((each for each in reversed(phases) if each.folder("train")), phases[-1])
    for each in phases:
        if each.name == name:
            return each
    known = ", ".join(each.name for each in phases)
    raise InputError(f"Run {run.id} has no phase `{name}`. {f'It has: {known}.' if known else 'Leave out --phase.'}")
