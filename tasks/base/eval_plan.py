"""The plan of an evaluation: its sets, how they are sampled and graded, and the cache of the baseline's responses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.formats.jobs import EvaluateJob, Questions, SetToScore
from reprise.artifacts.formats.outputs import Environment, Inputs, PromptSet
from reprise.artifacts.recipe.schema import Precision, Recipe
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.evaluation.partial_results import DRAFTS
from reprise.engines.evaluation.requests import write_requests
from reprise.engines.inference.base import CONTEXT_MARGIN
from reprise.engines.models.config import read_model_config
from reprise.engines.planning.rules import length_limits
from reprise.tasks.base.context import Context, Result
from reprise.tasks.base.prefect_ui import log_info, log_warning
from reprise.tasks.base.retry import with_retries
from reprise.tasks.base.user_functions import UserFunctions

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness


class EvalInputs(NamedTuple):
    """What every model of a run is evaluated on: the checked sets and the harness's tasks, in one precision."""

    checked: Result[Inputs]
    tasks: "Sequence[Harness]"
    precision: Precision

    def of_guards(self, recipe: Recipe) -> "EvalInputs":
        """With only the guard sets, which are those that have a `max_drop`."""
        inputs = self.checked.output
        guards = tuple(each for each in inputs.eval if each.name in recipe.eval.max_drops)
        return self._replace(checked=replace(self.checked, output=inputs.model_copy(update={"eval": guards})))


class EvalPlan:
    def __init__(
        self, context: Context, environment: Environment, inputs: EvalInputs, functions: UserFunctions
    ) -> None:
        self._context = context
        self._recipe = context.run.recipe
        self._environment = environment
        self._eval_inputs = inputs
        self._inputs = inputs.checked.output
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
            "precision": self._eval_inputs.precision,
            "generator": self._recipe.rollout.backend,
            "raw": self._recipe.rollout.raw,
            "image": self._environment.digest,
        }

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """By the name of each set and task. Two models' scores can be compared if these are equal."""
        of_sets = {name: digest_of([settings, self.grading()]) for name, settings in self.sets.items()}
        of_tasks = {task.settings.label: task.digest for task in self._eval_inputs.tasks}
        return {name: digest[:16] for name, digest in (of_sets | of_tasks).items()}

    def cached_baseline(self, name: str) -> Path:
        """The file of the starting model's responses, which all runs share. It may not exist yet."""
        key = digest_of([self.fingerprints[name], self.baseline(), self._context.code.name])[:16]
        return self._context.workspace.baselines / f"{key}.parquet"

    def job(self, folder: Path, export: Path, with_baseline: bool) -> EvaluateJob:
        recipe, new_tokens = self._functions.frozen(folder), self._recipe.eval_new_tokens

        def questions(name: str, file: Path, responses: Path) -> Questions:
            baseline = self.cached_baseline(name) if with_baseline else None
            if baseline and baseline.exists():
                baseline.touch()  # `gc` goes by its last use
            return Questions(name=name, file=file, responses=responses, baseline=baseline)

        def set_to_score(name: str, file: str) -> SetToScore:
            files = questions(name, self._eval_inputs.checked.folder / file, folder / f"{name}.parquet")
            return SetToScore.model_validate({**dict(files), **self.sets[name]})

        def task_to_score(task: "Harness") -> Questions:
            name = task.settings.label
            write_requests(task.requests, file := folder / DRAFTS / f"{name}.requests.parquet")
            return questions(name, file, replies_file(folder, name))

        requests = [request for task in self._eval_inputs.tasks for request in task.requests]
        lengths = [len(each.context) + max(len(each.continuation), each.new_tokens) for each in requests]
        return EvaluateJob(
            output=folder,
            pool=recipe.pool,
            model=self._inputs.model,
            export=export,
            precision=self._eval_inputs.precision,
            sets=[set_to_score(each.name, each.file) for each in self._inputs.eval],
            tasks=list(map(task_to_score, self._eval_inputs.tasks)),
            context_tokens=max([*lengths, context_needed(self._inputs.eval, recipe.rollout, new_tokens)]),
            max_new_tokens=new_tokens,
            rollout=recipe.rollout,
            reward=recipe.reward,
            recovery=recipe.recovery,
        )


def load_harness_tasks(recipe: Recipe, inputs: Inputs) -> "list[Harness]":
    """The recipe's tasks of lm-evaluation-harness, which is optional and slow to import."""
    if not recipe.eval.lm_eval:
        return []
    from reprise.engines.evaluation.harness import Harness

    model, loaded = inputs.model.folder, []
    tokenizer = Tokenizer(model, inputs.model.template_options)
    context = min(length_limits(recipe, read_model_config(model)).values()) - CONTEXT_MARGIN
    for settings in recipe.eval.lm_eval:
        load = partial(Harness, settings, tokenizer, recipe.data.system_prompt, context, recipe.eval_new_tokens)
        loaded.append(with_retries(load, recipe.recovery.retries, partial(log_warning, "check")))
        log_info("check", f"{settings.label}: {loaded[-1].rows} rows")
    return loaded


def context_needed(sets: Iterable[PromptSet], rollout: Rollout, new_tokens: int) -> int:
    """The tokens of the longest prompt with its response."""
    return max((rollout.longest_prompt(each.longest) + new_tokens for each in sets), default=0)


def replies_file(folder: Path, task: str) -> Path:
    return folder / DRAFTS / f"{task}.replies.parquet"
