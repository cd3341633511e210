"""Reads and audits a recipe's data sets, and checks that they suit its models and engines. It reads no weights.

The check stage, rehearsals and `reprise data check` share this.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from reprise.artifacts.data.parsing.examples import NeedsGold
from reprise.artifacts.data.sets.audit import audit
from reprise.artifacts.data.sets.datasets import Dataset, read_dataset
from reprise.artifacts.data.sets.row_sets import DataIssue, RowSet
from reprise.artifacts.data.tokens.image_processor import ImageProcessor, image_marks
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.data import Data, Source
from reprise.artifacts.recipe.sections.evaluation import EvalSet, ValidationSet
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.images.spec import spec_of
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import CONTEXT_MARGIN
from reprise.engines.models.config import read_model_config
from reprise.engines.planning.rules import length_limits, require_lengths
from reprise.engines.rewards.registry import needs_gold, refused_answers

T = TypeVar("T")


class RecipeData:
    """The training, validation and evaluation sets of one phase."""

    def __init__(
        self,
        data: Data,
        held_out: Sequence[EvalSet],
        validation: Sequence[ValidationSet] = (),
        *,
        trains: bool = True,
        supervised: bool = False,
        reward: Reward | None = None,
        phases: Sequence[Recipe] = (),
    ) -> None:
        """`phases` are all of the run's. The evaluation is graded by the last one's reward."""
        self._phases = phases

        def read(source: Source, supervised: bool, reward: Reward | None, share: float = 0) -> Dataset:
            return read_dataset(
                source,
                supervised=supervised,
                evaluated_share=share,
                needs_gold=gold_needed(reward or Reward(), phases),
                episodic=any(phase.rollout.has_episodes for phase in phases),
                whole_rows=_has_agent(phases) and not supervised,
            )

        def read_validation(source: ValidationSet, supervised: bool, reward: Reward | None) -> Dataset:
            share = max((each.share or 0 for each in held_out if each.selection == source.selection), default=0)
            return read(source, supervised, reward, share)

        others = {source: phase for phase in phases for source in phase.validation.sets if source not in validation}
        self.other_validation = [
            read_validation(source, phase.algorithm.is_supervised, phase.reward)
            for source, phase in others.items()
            if trains
        ]
        """The validation sets of other phases, which this phase must not train on either."""
        self._data = data
        self.datasets: dict[str, list[Dataset]] = {}
        if trains:
            self.datasets["train"] = [read(source, supervised, reward) for source in data.sources]
            for source in validation:
                self.datasets[f"validation/{source.label}"] = [read_validation(source, supervised, reward)]
        grading = phases[-1].reward if phases else reward
        self.datasets |= {f"eval/{each.label}": [read(each, False, grading)] for each in held_out}

    @classmethod
    def of(cls, recipe: Recipe, *, trains: bool = True, phases: Sequence[Recipe] = ()) -> "RecipeData":
        supervised = recipe.algorithm.is_supervised
        return cls(
            recipe.data,
            recipe.eval.sets,
            recipe.validation.sets,
            trains=trains,
            supervised=supervised,
            reward=recipe.reward,
            phases=phases,
        )

    def audited(
        self, reward: Reward, tokenising: DatasetTokenizer | None, context: int | None = None
    ) -> tuple[dict[str, RowSet], list[DataIssue]]:
        """The sets are under `train`, `validation/NAME` and `eval/NAME`. `context` is the model's."""
        sets = {key: RowSet(key.rpartition("/")[2], datasets) for key, datasets in self.datasets.items()}
        validation, held_out = under("validation", sets), under("eval", sets)

        def refused(source: str, answers: Collection[str]) -> set[str]:
            return set() if _may_be_unused(reward, self._phases) else refused_answers(reward, source, answers)

        others = [RowSet(each.source.title, [each]) for each in self.other_validation]
        return sets, audit(self._data, sets.get("train"), validation, held_out, refused, tokenising, context, others)


def gold_needed(reward: Reward, phases: Sequence[Recipe]) -> NeedsGold:
    return (lambda _: False) if _may_be_unused(reward, phases) else partial(needs_gold, reward)


def _may_be_unused(reward: Reward, phases: Sequence[Recipe]) -> bool:
    """An agent may return its own reward, so the default one makes no demands on its rows."""
    return _has_agent(phases) and not reward.parts and reward.name == Reward().name


def _has_agent(phases: Sequence[Recipe]) -> bool:
    return any(phase.rollout.agent.is_set for phase in phases)


def under(use: str, sets: Mapping[str, T]) -> tuple[T, ...]:
    return tuple(each for key, each in sets.items() if key.startswith(f"{use}/"))


def fitting_sets(
    recipe: Recipe, data: RecipeData, tokenising: DatasetTokenizer, model: Path, teacher: Path | None
) -> tuple[dict[str, RowSet], tuple[str, ...]]:
    """The audited sets, and the warnings about them. Raises InputError."""
    sets, problems = data.audited(recipe.reward, tokenising, read_model_config(model).max_positions)
    if any(each.action == "refuse" for each in problems):
        raise InputError("\n".join(str(each) for each in problems if each.action != "keep"))
    if any(dataset.has_images for rows in sets.values() for dataset in rows.datasets):
        _require_vision(recipe, model, teacher)
    if (train := sets.get("train")) and not train.is_supervised:  # else the audit has held it to the model's context
        _require_room(recipe, train, model, teacher)
    if recipe.rollout.agent.is_set:
        require_lengths(recipe, read_model_config(model))
    if unfit := unfit_held_out(recipe, sets, model):
        raise InputError("\n".join(map(str, unfit)))
    return sets, tuple(dict.fromkeys(map(str, problems)))


def unfit_held_out(recipe: Recipe, sets: Mapping[str, RowSet], model: Path) -> list[DataIssue]:
    """Rows of validation and evaluation that could not be scored. The sets have been tokenised."""
    context, problems = read_model_config(model).max_positions, list[DataIssue]()
    for key, rows in sets.items():
        if key == "train" or rows.lengths is None:
            continue
        limits = [(context, "the model's context", "")]
        if rows.response_lengths is not None:  # the trainer scores these
            needed, remedy = rows.lengths + rows.response_lengths, ""
        else:
            section = "eval" if key.startswith("eval/") else "rollout"
            new_tokens = recipe.eval_new_tokens if section == "eval" else recipe.rollout.max_new_tokens
            needed, remedy = rows.lengths + new_tokens + CONTEXT_MARGIN, f"lower `{section}.max_new_tokens`, or "
            if recipe.rollout.cache_tokens:
                limits.append((recipe.rollout.cache_tokens, "`rollout.cache_tokens`", "raise that, "))
        for limit, what, further in limits:
            message = (
                f"up to {needed[rows.kept].max(initial=0)} tokens with the response, but {what} is {limit}. "
                f"Every held-out row is scored, so {further}{remedy}shorten or remove such rows."
            )
            known = len(rows.problems)
            rows.note("too_long", (needed > limit) & rows.kept, ("row needs", "rows need"), message, "refuse")
            problems += rows.problems[known:]
    return problems


def _require_vision(recipe: Recipe, model: Path, teacher: Path | None) -> None:
    if recipe.rollout.agent.is_set:
        raise InputError("The rows have images, and an agent can send only text. Use `rollout.episode` for images.")
    GENERATORS[recipe.rollout.backend].require_images(spec_of(recipe).versions[recipe.rollout.backend])
    if reason := read_model_config(model).unpackable:
        raise InputError(f"Images are trained in packed rows, but {reason}. Use a model without that.")
    if teacher and not (image_marks(teacher) and ImageProcessor.of(teacher) == ImageProcessor.of(model)):
        raise InputError("The teacher does not take images as the student does. Use one of the student's family.")


def _require_room(recipe: Recipe, rows: RowSet, model: Path, teacher: Path | None) -> None:
    needed = rows.longest + recipe.rollout.max_new_tokens + CONTEXT_MARGIN
    limits = length_limits(recipe, read_model_config(model))
    if teacher:
        limits["the teacher's context"] = read_model_config(teacher).max_positions
    for what, limit in limits.items():
        if needed > limit:
            raise InputError(
                f"The longest prompt of the {rows.name} set and its response need {needed} tokens, "
                f"but {what} is {limit}. Lower `data.max_prompt_tokens` or `max_new_tokens`."
            )


def require_same_ids(teacher: Path, student: Path) -> None:
    """In distillation, the teacher scores the student's token ids."""
    theirs, ours = Tokenizer(teacher).ids, Tokenizer(student).ids
    for token, number in ours.items():
        if theirs.get(token) != number:
            raise InputError(
                f"The teacher's tokenizer does not give {token!r} the id {number}, as the student's does. "
                "Set `algorithm.teacher.path` to a model of the same family."
            )
    if (fewer := read_model_config(teacher).vocabulary) < (more := read_model_config(student).vocabulary):
        raise InputError(f"The teacher scores {fewer} ids, but the student can write {more}. Use a larger teacher.")
