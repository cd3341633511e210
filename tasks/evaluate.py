"""The evaluate stage: the export against the starting model, on held-out rows."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.files.model_files import declared_stop_ids, read_json
from reprise.artifacts.formats.jobs import EvaluateJob
from reprise.artifacts.formats.outputs import Scores, SetScore
from reprise.artifacts.report.text import describe_sample, score_metrics, score_rows
from reprise.engines.evaluation.measures import score_set
from reprise.engines.evaluation.partial_results import DRAFTS
from reprise.engines.evaluation.requests import read_replies
from reprise.engines.models.config import read_model_config
from reprise.tasks.base.context import Context
from reprise.tasks.base.eval_plan import EvalPlan, Exam, replies_file
from reprise.tasks.base.job_stage import JobStage
from reprise.tasks.base.log import log_warning
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.pool import Pool

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness

_MANY_CUT_OFF = 0.25


class Candidate(NamedTuple):
    """A Hugging Face folder, of the starting model's architecture, tokenizer and template."""

    folder: Path
    digest: str

    def unlikeness(self, starting: Path) -> str | None:
        """Prompts are token ids, and one server loads both models."""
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
    follows: ClassVar[tuple[str, ...]] = ("convert", "pool")
    output_type = Scores

    def __init__(self, context: Context, pool: Pool, exam: Exam, model: Candidate) -> None:
        super().__init__(context, pool)
        self.recipe = context.run.recipe  # every phase's model is asked as the last one's is
        self._exam = exam
        self._model = model
        self._is_compared = model.digest != exam.checked.output.model.digest
        self._functions = UserFunctions(self.recipe, sections=("reward", "rollout"))
        self._asked = EvalPlan(context, pool.environment, exam, self._functions)

    def reads(self) -> dict[str, Any]:
        return {
            "export": self._model.digest,
            "sets": self._asked.sets,
            "lm_eval": {task.settings.label: task.digest for task in self._exam.tasks},
            "cache_tokens": self.recipe.rollout.cache_tokens,
            **self._asked.grading(),
            **self._asked.baseline(),
        }

    def require_ready(self) -> None:
        python = self.pool.environment.python
        self._functions.require_working(self.folder, python, self.context.code, self.logs / "trial.log")

    def job(self) -> EvaluateJob:
        return self._asked.job(self.folder, self._model.folder, with_baseline=self._is_compared)

    def output_of(self, result: dict[str, Any]) -> Scores:
        tasks = {task.settings.label: task for task in self._exam.tasks}
        scores = tuple(self._score(name, tasks.get(name)) for name in self._asked.conditions)
        shutil.rmtree(self.folder / DRAFTS, ignore_errors=True)
        return Scores(sets=scores)

    def _score(self, name: str, task: "Harness | None") -> SetScore:
        answers, baseline = self.folder / f"{name}.parquet", self.folder / f"{name}.baseline.parquet"
        labels = self.recipe.reward.all_labels
        if task:
            task.grade(read_replies(replies_file(self.folder, name)), answers)
        if not self._is_compared:
            return score_set(name, self._asked.conditions[name], answers, None, labels)
        if task:
            task.grade(read_replies(self._asked.known_answers(name)), baseline)
        else:
            shutil.copyfile(self._asked.known_answers(name), baseline)
        return score_set(name, self._asked.conditions[name], answers, baseline, labels)

    def metrics(self, output: Scores) -> dict[str, float]:
        return {name: value for score in output.sets for name, value in score_metrics(score).items()}

    def report(self, output: Scores) -> None:
        if self.phase.is_last:
            self.context.run.record.progress.eval = output.sets
            self.context.pipeline_run.log_metrics(self.metrics(output))
            self.context.board.show_table("evaluation", [row for score in output.sets for row in score_rows(score)])
        answers = read_table(self.folder / output.sets[0].answers)
        for sample in answers.take(sorted({0, len(answers) - 1})).to_pylist():
            self.log_info(f"a sample: {describe_sample(sample)}")
        for score in output.sets:
            for model, measures in [("model", score), ("starting model", score.starting_model)]:
                if measures and measures.failed:
                    log_warning(self.title, f"{score.name}: {measures.failed} of the {model}'s answers got no reward")
                if measures and measures.cut_off > _MANY_CUT_OFF:
                    share = f"{measures.cut_off:.0%} of the {model}'s responses"
                    log_warning(self.title, f"{score.name}: {share} are cut off (`eval.max_new_tokens`)")
        for file in self.folder.glob("*.parquet"):
            self.tracked.log_file(file)
