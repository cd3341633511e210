"""When a command is killed and given again, it resumes the same run, and starts no second training."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

from prefect import runtime

from reprise.artifacts.certificates import share_certificates
from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.locks import locked
from reprise.artifacts.store.runs import RECORD, Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.registry import CHAMPION, Registry
from reprise.artifacts.tracking.server import MlflowServer, mlflow_errors
from reprise.flows.runtime.attempts import Ending, attempt, require_no_work_elsewhere, run_id_of
from reprise.flows.runtime.summaries import command_name
from reprise.tasks.base.context import Context
from reprise.tasks.base.input_digests import DATA, changed_inputs
from reprise.tasks.base.prefect_ui import log_info


def start_or_continue(record: Callable[[], RunRecord], command: object, work: Callable[[Context], None]) -> Ending:
    """`command` is the flow's parameters, as JSON."""
    share_certificates()
    workspace, flow_run = Workspace.from_environment(), runtime.flow_run.id
    own = run_id_of(flow_run)
    # Retry in the UI starts the flow again with the same id.
    if (workspace.runs / own / RECORD).exists():
        return attempt(own, Run.open, work)
    if runtime.flow_run.run_count > 1:
        for run in workspace.all_runs()[0]:
            if flow_run in run.record.continued_by:
                return attempt(run.id, Run.open, work)

    with ExitStack() as choosing:
        try:
            require_no_work_elsewhere()
            new = record()
            new.command = digest_of(command)
            choosing.enter_context(locked(workspace.series / f"start-{new.command[:16]}"))
            earlier = run_to_continue(workspace, new)
        except RepriseError as error:
            return attempt(own, partial(_refuse, error), work)  # so that the webhook hears of it

        def opened(folder: Path) -> Run:
            if not earlier:
                return Run(folder, new)
            run = Run.open(folder)
            run.record.continued_by.append(flow_run)
            log_info("run", f"resuming run {run.id}, which has the same recipe and whose command was killed")
            return run

        def recorded(context: Context) -> None:
            choosing.close()
            work(context)

        return attempt(earlier.id if earlier else own, opened, recorded)


def run_to_continue(workspace: Workspace, new: RunRecord) -> Run | None:
    """Raises InputError if an earlier run is in the way. Runs of a series are skipped then, and not refused."""
    alike = [run for run in workspace.all_runs()[0] if _is_alike(run.record, new)]
    for run in alike:
        summary = run.summary()
        if summary["state"] != "running":
            continue
        # A series reads its own copy of the data, so its job is good whatever has become of the files.
        changes = [each for each in _changes(workspace, run.record, new) if not (new.series and each == DATA)]
        if summary["flow_has_gone"] and not changes:
            return run
        if new.series:
            return None
        if summary["flow_has_gone"]:
            raise InputError(
                f"Run {run.id} has lost its flow, and its job still holds its devices, at step {summary['step']}. "
                f"Since it began, {' and '.join(changes)} changed. To resume it, undo that. To train afresh, "
                f"stop it with `{command_name()} down`, which saves its step. Then give this command again."
            )
        if not changes:
            raise InputError(
                f"Run {run.id} is going on in another process, with the same recipe and data. Wait for it, or "
                "cancel it. For a second run beside it, give another `seed`."
            )
    if alike and alike[0].summary()["flow_has_gone"] and not _changes(workspace, alike[0].record, new):
        return alike[0] if _has_todays_champion(alike[0].record) else None
    return None


def _is_alike(earlier: RunRecord, new: RunRecord) -> bool:
    def purpose(run: RunRecord) -> object:
        return run.kind, run.series, run.subject, run.is_trial, run.parent, run.fork, run.sweep and run.sweep.plan

    is_same_kind = purpose(earlier) == purpose(new)
    return is_same_kind and (earlier.recipe == new.recipe or (bool(new.command) and earlier.command == new.command))


def _changes(workspace: Workspace, earlier: RunRecord, new: RunRecord) -> list[str]:
    if earlier.recipe != new.recipe:
        return ["the recipe"]
    return changed_inputs(workspace, new, earlier.inputs)


def _has_todays_champion(earlier: RunRecord) -> bool:
    """After a promotion or a rollback, the same command means another starting point."""
    if earlier.champion is None:
        return True
    with mlflow_errors("name the champion"):
        champion = Registry(MlflowServer.from_environment(), earlier.recipe.registered_name).aliased(CHAMPION)
    return earlier.champion.version == (champion.number if champion else None)


def _refuse(error: RepriseError, _: Path) -> NoReturn:
    raise error
