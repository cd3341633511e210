"""The stages that each phase of a recipe has: check, train, convert and evaluate."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from reprise.artifacts.formats.manifests import LOGS
from reprise.artifacts.formats.outputs import Exported, Inputs, PhaseScore, Scores, StartingModel, Trained
from reprise.artifacts.formats.problems import read_problems
from reprise.engines.evaluation.measures import gain_interval
from reprise.engines.rl.schedules import require_schedule
from reprise.tasks.base.context import Context, Result
from reprise.tasks.base.eval_plan import Exam
from reprise.tasks.base.user_functions import UserFunctions
from reprise.tasks.check import Check
from reprise.tasks.convert import Convert
from reprise.tasks.evaluate import Candidate, Evaluate
from reprise.tasks.pool import Pool
from reprise.tasks.train import Train

if TYPE_CHECKING:
    from reprise.engines.evaluation.harness import Harness


class Retrained(NamedTuple):
    exported: Result[Exported]
    model: Candidate
    exam: Exam
    scored: Result[Scores]


def check_phases(context: Context) -> list[Result[Inputs]]:
    """All of them, before any device is taken."""
    checked = []
    for own in context.for_each_phase():
        checked.append((stage := Check(own)).run())
        require_schedule(stage.recipe.with_steps(checked[-1].output.train.rows).train)
    # SFT can teach the model a further token that ends its reply.
    stop_ids = tuple(sorted({token for each in checked for token in each.output.model.stop_ids}))
    return [_with_model(each, stop_ids=stop_ids) for each in checked]


def run_phases(
    context: Context,
    pool: Pool,
    checked: Sequence[Result[Inputs]],
    tasks: "Sequence[Harness]",
    train: type[Train] = Train,
    convert: type[Convert] = Convert,
) -> Retrained:
    """Each phase starts from the export of the one before. Gives what the last has left."""
    start, phases = checked[-1].output.model, context.for_each_phase()
    # A later phase's own functions must not fail only when the earlier ones have had the devices.
    for recipe, inputs in list(zip(context.run.recipe.each_phase().values(), checked, strict=True))[1:]:
        logs = inputs.folder / LOGS
        UserFunctions(recipe).require_working(logs, pool.environment.python, context.code, logs / "trial.log")
    kept: tuple[StartingModel, Result[Trained]] | None = None
    before: Result[Scores] | None = None
    for own, inputs in zip(phases, checked, strict=True):
        context.run.record.progress.step = 0
        inputs = _with_model(inputs, folder=start.folder, digest=start.digest)
        trained = train(own, pool, inputs, tasks).run()
        if trained.output.checkpoint or not kept:
            kept = inputs.output.model, trained
        context.results["train"] = kept[1]
        exported = convert(own, pool, *kept).run()
        model = Candidate(exported.folder / exported.output.folder, exported.digest)
        exam = Exam(checked[-1], tasks, kept[1].output.precision)
        scored = Evaluate(own, pool, exam, model).run()
        if own.phase and own.phase.name:
            context.run.record.progress.phases += _added(own.phase.name, before, scored)
        start, before = start.model_copy(update=model._asdict()), scored
    return Retrained(exported, model, exam, scored)


def _with_model(inputs: Result[Inputs], **changes: object) -> Result[Inputs]:
    model = inputs.output.model.model_copy(update=changes)
    return replace(inputs, output=inputs.output.model_copy(update={"model": model}))


def _added(phase: str, before: Result[Scores] | None, scored: Result[Scores]) -> tuple[PhaseScore, ...]:
    added = []
    for index, score in enumerate(scored.output.sets):
        earlier = before.folder / score.answers if before else scored.folder / score.baseline_answers
        accuracy = before.output.sets[index].accuracy if before else score.baseline
        gain = gain_interval(read_problems(earlier), read_problems(scored.folder / score.answers))
        figures = {"before": accuracy, "accuracy": score.accuracy, "cut_off": score.cut_off, **gain._asdict()}
        added.append(PhaseScore.model_validate({"phase": phase, "set": score.name, **figures}))
    return tuple(added)
