"""What the models of a run are asked, and where the starting model's answers are kept for all runs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.jobs import EvaluateJob, Questions, SetToScore
from reprise.artifacts.formats.outputs import Environment, Inputs
from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.engines.evaluation.partial_results import DRAFTS
from reprise.engines.evaluation.requests import write_requests
from reprise.tasks.base.context import Context, Result
from reprise.tasks.base.user_functions import UserFunctions

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness


class Exam(NamedTuple):
    checked: Result[Inputs]
    tasks: "Sequence[Harness]"
    precision: Precision

    def of_guards(self, recipe: Recipe) -> "Exam":
        """Without the sets that have to show a gain."""
        inputs = self.checked.output
        guards = tuple(each for each in inputs.eval if each.name in recipe.eval.max_drops)
        return self._replace(checked=replace(self.checked, output=inputs.model_copy(update={"eval": guards})))


class EvalPlan:
    def __init__(self, context: Context, environment: Environment, exam: Exam, functions: UserFunctions) -> None:
        self._context = context
        self._recipe = context.run.recipe
        self._environment = environment
        self._exam = exam
        self._inputs = exam.checked.output
        self._functions = functions

    @cached_property
    def sets(self) -> dict[str, dict[str, Any]]:
        settings = {each.label: each for each in self._recipe.eval.sets}
        return {
            prompts.name: {
                "rows": prompts.digest,
                "temperature": settings[prompts.name].sampling_temperature(prompts.repeats),
                **settings[prompts.name].model_dump(include={"samples", "top_p", "top_k"}),
            }
            for prompts in self._inputs.eval
        }

    def grading(self) -> dict[str, Any]:
        attempt = self._context.run.record.progress.attempt
        return {
            "max_new_tokens": self._recipe.eval_new_tokens,
            "reward": self._functions.reward_identity(),
            **({"stop": self._recipe.rollout.stop} if self._recipe.rollout.stop else {}),
            **self._functions.identities("rollout"),
            # Nothing tells when a service has changed, so its grades hold for this attempt alone.
            **({"attempt": attempt} if self._functions.has_unversioned_reward else {}),
        }

    def baseline(self) -> dict[str, Any]:
        return {
            "baseline": self._inputs.model.digest,
            "precision": self._exam.precision,
            "generator": self._recipe.rollout.backend,
            "raw": self._recipe.rollout.raw,
            "image": self._environment.digest,
        }

    @cached_property
    def conditions(self) -> dict[str, str]:
        """By the name of each set and task."""
        of_sets = {name: digest_of([settings, self.grading()]) for name, settings in self.sets.items()}
        of_tasks = {task.settings.label: task.digest for task in self._exam.tasks}
        return {name: digest[:16] for name, digest in (of_sets | of_tasks).items()}

    def known_answers(self, name: str) -> Path:
        """The starting model's. They may not be there yet."""
        key = digest_of([self.conditions[name], self.baseline(), self._context.code.name])[:16]
        return self._context.workspace.baselines / f"{key}.parquet"

    def job(self, folder: Path, export: Path, with_baseline: bool) -> EvaluateJob:
        recipe, new_tokens = self._functions.frozen(folder), self._recipe.eval_new_tokens

        def questions(name: str, file: Path, answers: Path) -> Questions:
            baseline = self.known_answers(name) if with_baseline else None
            if baseline and baseline.exists():
                baseline.touch()  # `gc` goes by its last use
            return Questions(name=name, file=file, answers=answers, baseline=baseline)

        def set_to_score(name: str, file: str) -> SetToScore:
            asked = questions(name, self._exam.checked.folder / file, folder / f"{name}.parquet")
            return SetToScore.model_validate({**dict(asked), **self.sets[name]})

        def task_to_answer(task: "Harness") -> Questions:
            name = task.settings.label
            write_requests(task.requests, file := folder / DRAFTS / f"{name}.requests.parquet")
            return questions(name, file, replies_file(folder, name))

        requests = [request for task in self._exam.tasks for request in task.requests]
        lengths = [len(each.context) + max(len(each.continuation), each.new_tokens) for each in requests]
        return EvaluateJob(
            output=folder,
            pool=recipe.pool,
            model=self._inputs.model,
            export=export,
            precision=self._exam.precision,
            sets=[set_to_score(each.name, each.file) for each in self._inputs.eval],
            tasks=list(map(task_to_answer, self._exam.tasks)),
            context_tokens=max([*lengths, *(each.longest + new_tokens for each in self._inputs.eval)]),
            max_new_tokens=new_tokens,
            rollout=recipe.rollout,
            reward=recipe.reward,
            recovery=recipe.recovery,
        )


def replies_file(folder: Path, task: str) -> Path:
    return folder / DRAFTS / f"{task}.replies.parquet"
