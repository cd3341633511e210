"""Checkpoint folders: what they hold, how they are saved atomically, which are kept, and which one a run resumes."""

import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import files_under, flush, flush_folder, write_text
from reprise.artifacts.files.digests import differences
from reprise.artifacts.files.documents import DamagedError, Document
from reprise.artifacts.files.model_files import copy_all_but_weights
from reprise.artifacts.files.tensor_files import stored_tensors
from reprise.artifacts.recipe.schema import Precision
from reprise.artifacts.recipe.sections.train import Lora

STATE = "state.json"
_DAMAGED_STATE = f"{STATE}.damaged"
_COLLAPSED = "collapsed"
# Anything else in the folder is the user's, such as a copy or an export.
_STEP_NAME = re.compile(r"step-\d{6,}")
_DRAFT_NAME = re.compile(r"unfinished-[0-9a-f]{8}")
# float32 weights and AdamW's two moments, and in bfloat16 the working copy too.
BYTES_PER_PARAMETER: dict[Precision, int] = {"float32": 12, "bfloat16": 14}
FOLDER = "hugging_face"
"""The subfolder with the starting model's config and tokenizer, so that the checkpoint can become a model again."""
_RECORD = "origin.json"
WINDOW_STEPS, WINDOW_GROUPS = 10, 128
"""Rewards are averaged over the fewest steps that have both."""


class Probe(BaseModel):
    """The trainer's log-probabilities of a fixed text. A generator or an export with its weights must give the same."""

    token_ids: list[int]
    logprobs: list[float]
    """Of each token but the first."""


class Choice(NamedTuple):
    """The row that prompt selection has given a prompt index. It is stored as a list."""

    row: int
    is_fair: bool
    """Whether it is of the quarter of all prompts that no success rate has a part in."""
    expects_right: bool | None = None
    """Whether all its responses will be right, or all wrong. None unless one of the two is likely."""


class DataPosition(BaseModel):
    """How far training has come through the prompts, which are numbered by one index that runs across epochs."""

    drawn: int = 0
    """How many prompts have been started."""
    unsettled: list[int] = []
    """The indices of prompts that were started, but neither trained on nor recorded as filtered."""
    choices: dict[int, Choice] = {}
    """Their rows, under prompt selection."""


class GroupReward(NamedTuple):
    """The rewards of one prompt's group of responses. It is stored as a list, so the order of fields is fixed."""

    prompt_index: int
    mean: float
    lowest: float
    right: float
    is_flat: bool
    """Whether all its rewards are equal."""
    version: int
    """The version of the oldest weights that generated any of it."""


class Health(BaseModel):
    """A run's latest rewards or losses, so that a collapse is also seen across a resume."""

    good_step: int = 0
    """The weights of this step have been seen to do well."""
    is_falling: bool = False
    latest: list[list[GroupReward]] = []
    """By the step at which they were counted."""
    waiting: list[GroupReward] = []
    """Groups that are not counted yet, because one with an earlier prompt index is unfinished."""
    best: list[GroupReward] = []
    """The window with the highest mean."""
    opening: float | None = None
    """The mean of the first window."""
    floor: float = 0.0
    """What a bad response earns."""
    losses: list[float] = []
    best_loss: float | None = None


class History(BaseModel):
    """What a resumed run must know to end where it would have."""

    seconds: float = 0.0
    """How much of the time budget is used."""
    has_signal: bool = True
    scores: dict[int, float] = {}
    """Validation scores by step. Higher is better."""
    health: Health | None = None

    @property
    def best_step(self) -> int | None:
        """The earliest step with the best score."""
        return max(sorted(self.scores), key=self.scores.__getitem__, default=None)


class CheckpointState(Document):
    step: int
    """Also the weight version."""
    position: DataPosition | None = None
    """None if each step trained the next `rollout.prompts` prompts."""
    lineage: dict[str, Any]
    """Every input and setting that decides what is learnt."""
    precision: Precision
    probe: Probe
    checksums: dict[str, int]
    sizes: dict[str, int] = {}
    history: History = History()

    def differences(self, lineage: Mapping[str, Any]) -> list[str]:
        return differences(self.lineage, lineage)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: CheckpointState

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        if (folder / _DAMAGED_STATE).exists():
            raise DamagedError(f"The checkpoint {folder} is damaged: it has failed its checksums.")
        if (folder / _COLLAPSED).exists():
            raise DamagedError(
                f"The checkpoint {folder} is not known to be from before its run collapsed. "
                f"If you want it regardless, delete its file `{_COLLAPSED}`."
            )
        if not (folder / STATE).is_file():
            raise DamagedError(f"The checkpoint {folder} has no {STATE}.")
        state = CheckpointState.read(folder / STATE)
        for name, size in state.sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise DamagedError(f"The checkpoint {folder} is damaged: {name} is missing or incomplete.")
        return cls(folder, state)

    @staticmethod
    def was_trained(folder: Path) -> bool:
        """False for a checkpoint that `reprise convert` wrote, which has no state."""
        return (folder / STATE).exists() or (folder / _DAMAGED_STATE).exists()

    def mark_damaged(self) -> None:
        (self.folder / STATE).rename(self.folder / _DAMAGED_STATE)

    def mark_collapsed(self) -> None:
        write_text(self.folder / _COLLAPSED, "")


class Checkpoints:
    """The checkpoints of one train stage's folder."""

    def __init__(self, stage_folder: Path) -> None:
        self.root = stage_folder / "checkpoints"

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:06d}"

    def survey(self) -> tuple[list[Checkpoint], dict[Path, str]]:
        """The intact checkpoints, oldest first, and what is wrong with each of the others."""
        whole: list[Checkpoint] = []
        broken = {draft: f"The checkpoint {draft} is half written." for draft in self._named(_DRAFT_NAME)}
        for folder in self._named(_STEP_NAME):
            try:
                whole.append(Checkpoint.open(folder))
            except DamagedError as error:
                broken[folder] = str(error)
        return sorted(whole, key=lambda each: each.state.step), broken

    def discard_drafts(self) -> None:
        for draft in self._named(_DRAFT_NAME):
            shutil.rmtree(draft, ignore_errors=True)

    def begin(self) -> Path:
        """An empty folder with a new name, since the writer of a killed trainer may still be at work in an old one."""
        draft = self._new_draft()
        draft.mkdir(parents=True)
        return draft

    def commit(self, draft: Path, state: CheckpointState, keep: int, is_last: bool = False) -> None:
        """Makes the draft a checkpoint, and removes old ones only once it is safe on disk."""
        sizes = {path.relative_to(draft).as_posix(): path.stat().st_size for path in files_under(draft)}
        state.model_copy(update={"sizes": sizes}).write(draft / STATE)
        flush_folder(draft)
        final = self.folder(state.step)
        if final.exists():  # it is damaged, or the resume would have taken it
            final.rename(self._new_draft())
        draft.rename(final)
        flush(self.root)
        whole, broken = self.survey()
        spared = [state.step, state.history.best_step]
        if (health := state.history.health) and (health.is_falling or not is_last):
            # The last good one, and the next to be judged: frequent saves would remove each before its turn.
            steps = [each.state.step for each in whole]
            spared.append(max((step for step in steps if step <= health.good_step), default=None))
            spared.append(min((step for step in steps if step > health.good_step), default=None))
        for old in [*broken, *(each.folder for each in whole[:-keep] if each.state.step not in spared)]:
            shutil.rmtree(old, ignore_errors=True)

    def take_over(self, checkpoint: Checkpoint) -> None:
        """Copies in a checkpoint from another stage folder."""
        draft = self._new_draft()
        shutil.copytree(checkpoint.folder, draft)
        flush_folder(draft)
        shutil.rmtree(self.folder(checkpoint.state.step), ignore_errors=True)  # a damaged copy
        draft.rename(self.folder(checkpoint.state.step))

    def _named(self, name: re.Pattern[str]) -> list[Path]:
        return [folder for folder in sorted(self.root.glob("*")) if name.fullmatch(folder.name)]

    def _new_draft(self) -> Path:
        return self.root / f"unfinished-{uuid.uuid4().hex[:8]}"


def newest_checkpoint(
    stage_folders: Iterable[Path], lineage: Mapping[str, Any], last_step: int
) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint to resume, and warnings that name broken ones or say why none can be resumed."""
    whole: list[Checkpoint] = []
    warnings: list[str] = []
    for stage_folder in stage_folders:
        found, broken = Checkpoints(stage_folder).survey()
        whole += found
        warnings += [f"{problem} It is passed over." for problem in broken.values()]
    usable = [each for each in whole if not each.state.differences(lineage) and each.state.step <= last_step]
    if whole and not usable:
        nearest = min(whole, key=lambda each: (len(each.state.differences(lineage)), -each.state.step))
        reasons = nearest.state.differences(lineage) or [f"`train.steps` is only {last_step}"]
        warnings.append(f"Starting afresh. The checkpoint {nearest.folder} is not resumed: {'; '.join(reasons)}.")
    return max(usable, key=lambda each: each.state.step, default=None), warnings


class Origin(Document):
    stores_head: bool
    """Some models store their output layer although it is tied to the embedding."""
    checksums: dict[str, int] = {}
    """Of a checkpoint that `convert` wrote. A trained one has them in its state."""


class FsdpRecord(Document):
    """Marks a checkpoint of FSDP, which has only the weights that were trained."""

    FILE: ClassVar[str] = "fsdp.json"

    model: Path
    """The starting model, which has the others."""
    tensors: dict[str, tuple[int, ...]]
    """The shapes in that model's files."""
    precision: Precision
    lora: Lora

    @classmethod
    def find(cls, checkpoint: Path) -> "FsdpRecord | None":
        return cls.read(checkpoint / cls.FILE) if (checkpoint / cls.FILE).exists() else None


def keep_origin(model: Path, checkpoint: Path, checksums: dict[str, int] | None = None) -> None:
    origin = Origin(stores_head="lm_head.weight" in stored_tensors(model), checksums=checksums or {})
    origin.write(checkpoint / FOLDER / _RECORD)
    copy_all_but_weights(model, checkpoint / FOLDER)


def read_origin(checkpoint: Path) -> Origin:
    if not (checkpoint / FOLDER / _RECORD).is_file():
        raise InputError(
            f"{checkpoint} is not a checkpoint of Reprise's: it has no {FOLDER}/{_RECORD}. "
            "Give a run's `checkpoints/step-N`, or a folder that `reprise convert --to megatron` wrote."
        )
    return Origin.read(checkpoint / FOLDER / _RECORD)
