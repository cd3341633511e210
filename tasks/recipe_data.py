"""A recipe's data sets, read and audited. The check stage and `reprise data check` share this."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

from reprise.artifacts.data.audit import audit
from reprise.artifacts.data.datasets import Dataset, read_dataset
from reprise.artifacts.data.row_sets import Problem, RowSet
from reprise.artifacts.data.tokenising import Tokenising
from reprise.artifacts.recipe.data import Data, Source
from reprise.artifacts.recipe.evaluation import EvalSet, ValidationSet
from reprise.artifacts.recipe.schema import Recipe, Reward
from reprise.engines.rewards.golds import needs_gold, refused_answers

T = TypeVar("T")


class RecipeData:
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

        def read(source: Source, supervised: bool, reward: Reward | None, share: float = 0) -> Dataset:
            needed = partial(needs_gold, reward or Reward())
            episodic = any(phase.rollout.episode for phase in phases)
            return read_dataset(
                source, supervised=supervised, evaluated_share=share, needs_gold=needed, episodic=episodic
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
        """Of other phases. No phase trains on these either."""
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
        """Of one phase."""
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
        self, reward: Reward, tokenising: Tokenising | None, context: int | None = None
    ) -> tuple[dict[str, RowSet], list[Problem]]:
        """The sets are under `train`, `validation/NAME` and `eval/NAME`. `context` is the model's."""
        sets = {key: RowSet(key.rpartition("/")[2], datasets) for key, datasets in self.datasets.items()}
        validation, held_out = under("validation", sets), under("eval", sets)
        refused = partial(refused_answers, reward)
        others = [RowSet(each.source.title, [each]) for each in self.other_validation]
        return sets, audit(self._data, sets.get("train"), validation, held_out, refused, tokenising, context, others)


def under(use: str, sets: Mapping[str, T]) -> tuple[T, ...]:
    return tuple(each for key, each in sets.items() if key.startswith(f"{use}/"))
