"""The evaluate stage: scores the exported model and the starting model (the baseline) on held-out rows."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.chat_template import with_chat_template
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.files.model_files import declared_stop_ids, locate_model, model_digest, read_json
from reprise.artifacts.formats.jobs import EvaluateJob
from reprise.artifacts.formats.outputs import Exported, Inputs, PhaseScore, Scores, SetScore, Trained
from reprise.artifacts.formats.problems import read_problems
from reprise.artifacts.report.text import describe_sample, score_metrics, score_rows
from reprise.engines.accelerators import find_accelerator
from reprise.engines.evaluation.measures import gain_interval, score_set
from reprise.engines.evaluation.partial_results import DRAFTS
from reprise.engines.evaluation.requests import read_harness_results
from reprise.engines.evaluation.score_range import stored_out_of_range
from reprise.engines.models.config import read_model_config
from reprise.tasks.base.context import Context, JobPool, Result
from reprise.tasks.base.eval_plan import EvalInputs, EvalPlan, replies_file
from reprise.tasks.base.job_stage import JobStage
from reprise.tasks.base.user_functions import UserFunctions

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness

_MANY_CUT_OFF = 0.25


class Candidate(NamedTuple):
    """A model to score, as a Hugging Face folder."""

    folder: Path
    digest: str

    @classmethod
    def at(cls, path: str, context: Context) -> "Candidate":
        template = context.run.recipe.model.chat_template
        folder = with_chat_template(locate_model(path), template, context.workspace.templates)
        return cls(folder, model_digest(folder, context.workspace.digests))

    @classmethod
    def exported(cls, context: Context) -> "Candidate":
        result = context.result("convert", Exported)
        return cls(result.folder / result.output.folder, result.digest)

    def mismatch(self, starting: Path) -> str | None:
        """What differs from the starting model but must not, since both get the same token ids in one server."""
        if read_model_config(self.folder) != read_model_config(starting):
            return "architecture"
        tokenizers = [read_json(folder / "tokenizer.json") for folder in (self.folder, starting)]
        if tokenizers[0] != tokenizers[1]:
            return "tokenizer"
        own, other = Tokenizer(self.folder), Tokenizer(starting)
        if own.template != other.template:
            return "chat template"
        stop_ids = declared_stop_ids(self.folder) | {own.end_of_turn}, declared_stop_ids(starting) | {other.end_of_turn}
        return "stop token" if stop_ids[0] != stop_ids[1] else None


class Evaluate(JobStage[Scores]):
    name = module = "evaluate"
    output_type = Scores

    @classmethod
    def run_in(cls, context: Context) -> None:
        before = context.results.get(cls.name)
        scored = cls(context, context.pool, eval_inputs(context), Candidate.exported(context)).run()
        if context.phase and context.phase.name:
            context.run.record.progress.phases += tuple(_gains_of(context.phase.name, before, scored))

    def __init__(self, context: Context, pool: JobPool, inputs: EvalInputs, model: Candidate) -> None:
        super().__init__(context, pool)
        self.recipe = context.run.recipe  # every phase's model is evaluated as the last one's is
        self._inputs = inputs
        self._model = model
        self._is_compared = model.digest != inputs.checked.output.model.digest
        self._functions = UserFunctions(self.recipe, sections=("reward", "rollout"))
        self._plan = EvalPlan(context, pool.environment, inputs, self._functions)

    def reads(self) -> dict[str, Any]:
        return {
            "export": self._model.digest,
            "sets": self._plan.sets,
            "lm_eval": {task.settings.label: task.digest for task in self._inputs.tasks},
            "cache_tokens": self.recipe.rollout.cache_tokens,
            **self._plan.grading(),
            **self._plan.baseline(),
        }

    def require_ready(self) -> None:
        python = self.pool.environment.python
        self._functions.require_working(self.folder, python, self.context.code, self.logs / "trial.log")

    def job(self) -> EvaluateJob:
        return self._plan.job(self.folder, self._model.folder, with_baseline=self._is_compared)

    def output_of(self, result: dict[str, Any]) -> Scores:
        tasks = {task.settings.label: task for task in self._inputs.tasks}
        scores = tuple(self._score(name, tasks.get(name)) for name in self._plan.fingerprints)
        shutil.rmtree(self.folder / DRAFTS, ignore_errors=True)
        return Scores(sets=scores)

    def _score(self, name: str, task: "Harness | None") -> SetScore:
        responses, baseline = self.folder / f"{name}.parquet", self.folder / f"{name}.baseline.parquet"
        labels = self.recipe.reward.all_labels
        if task:
            task.grade(read_harness_results(replies_file(self.folder, name)), responses)
        if not self._is_compared:
            return score_set(name, self._plan.fingerprints[name], responses, None, labels)
        if task:
            task.grade(read_harness_results(self._plan.cached_baseline(name)), baseline)
        else:
            shutil.copyfile(self._plan.cached_baseline(name), baseline)
        return score_set(name, self._plan.fingerprints[name], responses, baseline, labels)

    def metrics(self, output: Scores) -> dict[str, float]:
        return {name: value for score in output.sets for name, value in score_metrics(score).items()}

    def report(self, output: Scores) -> None:
        if self.phase.is_last:
            self.context.run.record.progress.eval = output.sets
            self.context.pipeline_run.log_metrics(self.metrics(output))
            self.context.publisher.show_table("evaluation", [row for score in output.sets for row in score_rows(score)])
        responses = read_table(self.folder / output.sets[0].answers)
        for sample in responses.take(sorted({0, len(responses) - 1})).to_pylist():
            self.log_info(f"example: {describe_sample(sample)}")
        for score in output.sets:
            if reason := stored_out_of_range(self.folder / score.answers):
                self.context.run.record.progress.warnings += (warning := f"On {score.name}, {reason}",)
                self.log_warning(warning)
            for model, measures in [("model", score), ("starting model", score.starting_model)]:
                if measures and measures.failed:
                    self.log_warning(f"{score.name}: {measures.failed} of the {model}'s responses got no reward")
                # A recipe that asks for brevity expects the starting model to run on.
                is_expected = measures is not score and self.recipe.promote.brevity_counts
                if measures and measures.cut_off > _MANY_CUT_OFF and not is_expected:
                    share = f"{measures.cut_off:.0%} of the {model}'s responses"
                    self.log_warning(f"{score.name}: {share} are cut off. To allow more, set `eval.max_new_tokens`")
        for file in self.folder.glob("*.parquet"):
            self.tracked.log_file(file)


class EvaluateGivenModel(Evaluate):
    """For `reprise eval`: scores the model that the user has named, where other runs score their export."""

    @classmethod
    def check_early(cls, context: Context) -> None:
        model = Candidate.at(str(context.run.record.subject), context)
        if mismatch := model.mismatch(context.result("check", Inputs).output.model.folder):
            advice = "Set `model.path` to its own base, or to itself."
            raise InputError(f"{model.folder} has another {mismatch} than the model that it is compared with. {advice}")

    @classmethod
    def run_in(cls, context: Context) -> None:
        recipe = context.run.recipe
        precision = recipe.model.precision
        if precision == "auto":
            precision = find_accelerator(recipe.pool.accelerator).fastest_precision()
        inputs = EvalInputs(context.result("check", Inputs), context.shared.harness_tasks, precision)
        cls(context, context.pool, inputs, Candidate.at(str(context.run.record.subject), context)).run()


def eval_inputs(context: Context) -> EvalInputs:
    """For a run that has trained: the last phase's sets, in the precision of training."""
    precision = context.result("train", Trained).output.precision
    return EvalInputs(context.result("check", Inputs), context.shared.harness_tasks, precision)


def _gains_of(phase: str, before: Result[Scores] | None, scored: Result[Scores]) -> Iterator[PhaseScore]:
    """What a phase has gained on each set: over the phase before, or over the starting model."""
    for index, score in enumerate(scored.output.sets):
        earlier = before.folder / score.answers if before else scored.folder / score.baseline_responses
        accuracy = before.output.sets[index].accuracy if before else score.baseline
        gain = gain_interval(read_problems(earlier), read_problems(scored.folder / score.answers))
        figures = {"before": accuracy, "accuracy": score.accuracy, "cut_off": score.cut_off, **gain._asdict()}
        yield PhaseScore.model_validate({"phase": phase, "set": score.name, **figures})
