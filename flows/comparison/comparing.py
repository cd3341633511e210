"""Compares finished runs: has each side's trainer score the fixed batch, judges, and records the verdict."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from uuid import UUID

from prefect import get_client, runtime

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.files.locks import locked
from reprise.artifacts.formats.outputs import Environment, StartingModel
from reprise.artifacts.formats.parity import BATCH, LOGPROBS, SIDES, ParityVerdict, ScoredBatch
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.report.parity import draw_verdict, finding_rows
from reprise.artifacts.store.code import store_code
from reprise.artifacts.store.runs import Run, run_lock
from reprise.artifacts.tracking.background import BackgroundSender
from reprise.artifacts.tracking.journal import Journal, TrackedRun, Tracker
from reprise.artifacts.tracking.server import JournalSender, MlflowServer
from reprise.artifacts.tracking.webhook import WebhookOutbox
from reprise.engines.parity.verdict import BatchFigures, judge
from reprise.flows.comparison.inputs import ComparisonInputs
from reprise.flows.graph import run_stages
from reprise.flows.runtime.cancellation import Interruptions
from reprise.tasks.base.context import Result
from reprise.tasks.base.finished_run import FinishedRun
from reprise.tasks.base.prefect_ui import ArtifactPublisher, log_info, log_warning
from reprise.tasks.fixed_batch import FixedBatchContext

_FLUSH_SECONDS = 30


class _ReadOnlyRun(Run):
    """A finished run, whose record a comparison must not change."""

    def save(self) -> None:
        return None


def compare(inputs: ComparisonInputs) -> ParityVerdict:
    comparison, mlflow = inputs.comparison, MlflowServer.from_environment()
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(comparison.lock, wait=False))
        except BlockingIOError:
            raise InputError("Another process is comparing these runs. Wait for it.") from None
        batch, figures, notes = inputs.batch, [], []
        with Interruptions(UUID(runtime.flow_run.id), is_deployed=bool(runtime.deployment.id)):
            for name, finished, model in zip(SIDES, inputs.scorers, inputs.models, strict=True):
                log_info("parity", f"the {name} side scores the fixed batch, with the set-up of run {finished.run.id}")
                scored, is_as_trained = _score(inputs, finished, model, batch, mlflow)
                logprobs = read_table(scored.folder / LOGPROBS)["logprob"].to_pylist()
                figures.append(BatchFigures(logprobs, scored.output.grad_norm))
                batch = scored.folder / BATCH
                if not is_as_trained:
                    notes.append(f"Reprise or the image has changed between the {name} side's run and its fixed batch.")
        verdict = judge(inputs.first, inputs.second, figures, inputs.terms, notes)
        verdict.write(comparison.verdict)
        curves = [[run.rewards for run in side] for side in (inputs.first, inputs.second)]
        draw_verdict(verdict, curves, comparison.plot)
        with _tracked(comparison.folder, mlflow) as tracked:
            _log(tracked, verdict, [comparison.terms, comparison.verdict, comparison.plot])
    _show(verdict, mlflow.page_of(comparison.id))
    return verdict


def _score(
    inputs: ComparisonInputs, finished: FinishedRun, model: StartingModel, batch: Path, mlflow: MlflowServer
) -> tuple[Result[ScoredBatch], bool]:
    """As one more stage of that run, so that it is reused, and its pool is found after a crash, as any other's."""
    workspace, record = inputs.workspace, finished.run.record.model_copy(deep=True)
    record.recipe = record.recipe.model_copy(update={"pool": finished.job.pool})
    run, code = _ReadOnlyRun(finished.run.folder, record), store_code(workspace)
    with run_lock(run.folder), _tracked(run.folder, mlflow) as tracked:
        context = FixedBatchContext(
            *(workspace, run, code, mlflow, tracked, ArtifactPublisher(), WebhookOutbox(workspace.notices, run.id)),
            finished=finished,
            model=model,
            batch=batch,
            seed=inputs.first[0].seed,
        )
        run_stages(context, "comparison")
    scored, environment = context.result("parity", ScoredBatch), context.result("image", Environment).output
    return scored, (code.name, environment.digest) == (finished.trained.code, finished.trained.reads["image"])


@contextmanager
def _tracked(folder: Path, mlflow: MlflowServer) -> Iterator[TrackedRun]:
    warn = partial(log_warning, "mlflow")
    sender = BackgroundSender("MLflow", JournalSender(Journal(folder), mlflow, warn).send, warn)
    try:
        yield Tracker(folder, sender.wake).pipeline_run
    finally:
        if not sender.flush(_FLUSH_SECONDS):
            warn("MLflow has not got all of the record. `reprise parity` on the same runs sends the rest")
        sender.close()


def _log(tracked: TrackedRun, verdict: ParityVerdict, files: Sequence[Path]) -> None:
    tracked.log_params(flatten({"margin": verdict.margins.model_dump()}))
    tracked.set_tags(
        {"parity.verdict": verdict.word, "parity.notes": " ".join(verdict.notes)}
        | {"parity.margins_precede_runs": verdict.margins_precede_runs}
        | {f"parity.{name}.runs": ",".join(getattr(verdict, name).runs) for name in SIDES}
        | {f"parity.{name}.set_up": getattr(verdict, name).set_up for name in SIDES}
    )
    for each in verdict.findings:
        figures = each.model_dump(exclude={"name", "margin", "alike"}, exclude_none=True)
        tracked.log_metrics({f"{each.name}/{name}": value for name, value in figures.items()})
    for file in files:
        tracked.log_file(file)
    tracked.set_state("completed")


def _show(verdict: ParityVerdict, page: str | None) -> None:
    publisher = ArtifactPublisher()
    publisher.show_table("parity", finding_rows(verdict))
    publisher.link_to_mlflow(page)
    with suppress(Exception), get_client(sync_client=True) as client:  # the verdict is stored, whatever Prefect does
        publisher.send(client, UUID(runtime.flow_run.id))
