"""One attempt at a run: it locks the run, starts the reporters, calls the stages, and records how they ended."""

import json
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import State, get_client, get_run_logger, runtime
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.states import Cancelled, Completed, Failed

from reprise.artifacts.certificates import share_certificates
from reprise.artifacts.errors import EngineError, InputError, RepriseError
from reprise.artifacts.files.disk import keep_reserve
from reprise.artifacts.formats.outputs import Usage
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.report.gaming import gaming_signs
from reprise.artifacts.report.page import write_report
from reprise.artifacts.report.samples_page import TABLE
from reprise.artifacts.store.code import store_code
from reprise.artifacts.store.results import phases_of
from reprise.artifacts.store.runs import RECORD, Progress, Run, RunRecord, as_crashed, run_lock
from reprise.artifacts.store.usage import usage_of
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import TrackedRun, Tracker
from reprise.artifacts.tracking.webhook import WebhookOutbox
from reprise.engines.pools.backends import release_pools
from reprise.engines.pools.base import DeviceRequest
from reprise.flows.runtime.cancellation import Interruptions
from reprise.flows.runtime.full_disk import explain_full_disk
from reprise.flows.runtime.labels import mlflow_tags
from reprise.flows.runtime.outbox import outbox_entry
from reprise.flows.runtime.reporters import Reporters
from reprise.tasks.base.context import Context
from reprise.tasks.base.prefect_ui import log_info, log_warning
from reprise.tasks.base.series import Skipped
from reprise.tasks.base.stage import describe_failure, state_after

FLOW = "reprise"
Ending = State[Any]
on_start: ContextVar[Callable[[Run], None]] = ContextVar("on_start", default=lambda _: None)
"""Tells a caller in this process which run it is, since a flow that fails returns nothing."""


def run_id_of(flow_run: UUID | str) -> str:
    """The end of the id, because its start is a time stamp."""
    return UUID(str(flow_run)).hex[-12:]


def open_or_create(record: Callable[[], RunRecord], folder: Path) -> Run:
    """Retry in the UI starts a flow again, which then finds its run."""
    if (folder / RECORD).exists():
        return Run.open(folder)
    require_no_work_elsewhere()
    return Run(folder, record())


def require_no_work_elsewhere() -> None:
    """For a flow run of which this workspace has nothing. A Retry must not silently start from the beginning."""
    if runtime.flow_run.run_count < 2:
        return
    with get_client(sync_client=True) as client:
        own = FlowRunFilter(id=FlowRunFilterId(any_=[runtime.flow_run.id]))
        # Prefect can lose a task's record in an outage, and artifacts are sent until they arrive.
        has_begun = client.read_task_runs(flow_run_filter=own, limit=1) or client.read_artifacts(flow_run_filter=own)
    if has_begun:
        raise InputError(
            f"An earlier attempt has begun this run, but the workspace {Workspace.named_root()} on "
            f"{socket.gethostname()} does not have it. The first line of its log says where it is. Give all workers "
            "of the pool that workspace, as REPRISE_HOME on shared storage, and retry. To start afresh, copy the run."
        )


def attempt_own_run(record: Callable[[], RunRecord], work: Callable[[Context], None]) -> Ending:
    """For a flow whose run has the flow run's id."""
    return attempt(run_id_of(runtime.flow_run.id), partial(open_or_create, record), work)


def attempt(run_id: str, open_run: Callable[[Path], Run], work: Callable[[Context], None]) -> Ending:
    """Opens the run and calls `work`. Its failure is recorded, and comes back as the flow's state."""
    share_certificates()
    try:
        return _attempt(run_id, open_run, work)
    except OSError as error:  # the record itself could not be written
        if problem := explain_full_disk(error):
            raise EngineError(problem) from None
        raise


def _attempt(run_id: str, open_run: Callable[[Path], Run], work: Callable[[Context], None]) -> Ending:
    workspace = Workspace.from_environment()
    folder, flow_run = workspace.runs / run_id, UUID(runtime.flow_run.id)
    with (
        # The worker signals for the outermost flow run, and only that is marked as cancelled.
        Interruptions(
            UUID(runtime.flow_run.root_flow_run_id), is_deployed=bool(runtime.deployment.id)
        ) as interruptions,
        outbox_entry(workspace, run_id, flow_run, runtime.flow_run.run_count) as entry,
        Reporters(workspace, folder, entry, interruptions) as reporters,
    ):
        try:
            with run_lock(folder):
                run = open_run(folder)
                tracker = Tracker(folder, reporters.wake)
                if run.record.progress.attempt:
                    close_record(run, tracker, reporters.notices)  # the last attempt's, if it was killed
                run.record.progress = Progress(attempt=entry.attempt)
                run.save()
                log_info("run", f"{run.id}, in {run.folder}")
                on_start.get()(run)
                try:
                    _work(work, workspace, run, tracker, reporters)
                finally:
                    interruptions.ignore()
                    # A crashed attempt may have left a pool that this one never took over.
                    if run.record.progress.state in ("cancelled", "completed"):
                        release_pools(run.cluster_folder, partial(log_warning, "pool"))
                    close_record(run, tracker, reporters.notices)
                    entry.ending = run.record.progress
                    entry.save()
        except RepriseError as error:  # before it had a record
            reporters.notices.add("failure", f"it could not start. {error}", stage=None, message=str(error))
            _remove_if_empty(folder)
            raise
    return _ending(run)


def close_record(run: Run, tracker: Tracker, notices: WebhookOutbox) -> None:
    """Writes the report and the final state, once. The flow calls this, or else the reconciler, with the run's lock."""
    progress = run.record.progress
    if progress.ended:
        return
    as_crashed(progress)
    run.save()
    try:
        tracker.pipeline_run.set_tags({"reprise.state": progress.state})
        _sum_up(run, tracker.pipeline_run)
        for file in (run.folder / RECORD, *write_report(run)):
            tracker.pipeline_run.log_file(file)
        if (run.folder / TABLE).exists():  # by this tag, MLflow knows it for a table
            tracker.pipeline_run.set_tags({"mlflow.loggedArtifacts": json.dumps([{"path": TABLE, "type": "table"}])})
    finally:
        tracker.end_open_runs(progress.state)
        if failure := progress.failure:
            notices.add("failure", describe_ending(progress), **failure.model_dump(mode="json", exclude={"exit_code"}))
        progress.ended = time.time()  # last, so that a kill before it leaves all of this to the reconciler
        run.save()


def _sum_up(run: Run, tracked: TrackedRun) -> None:
    """Notes what the run has used, and any signs of a gamed reward."""
    progress = run.record.progress
    with suppress(RepriseError):  # a run can fail for its pool's settings, or for a damaged file
        progress.usage = usage_of(run, DeviceRequest.of(run.recipe).devices) | progress.usage
        progress.gaming_signs = tuple(without_secrets(sign) for phase in phases_of(run) for sign in gaming_signs(phase))
    run.save()
    for stage, used in [*progress.usage.items(), ("total", sum(progress.usage.values(), Usage()))]:
        tracked.log_metrics({f"usage/{stage}/{name}": amount for name, amount in used if amount})
    if progress.gaming_signs:
        tracked.set_tags({"reprise.gaming_signs": " ".join(progress.gaming_signs)})


def describe_ending(progress: Progress) -> str:
    if failure := progress.failure:
        subject = f"The {failure.stage} stage" if failure.stage else "The run"
        return f"{subject} failed. {failure.message}" + (f"\nLog: {failure.log}" if failure.log else "")
    if verdict := progress.verdict:
        return f"Version {verdict.version} of {verdict.name} is {'' if verdict.promoted else 'not '}promoted."
    return progress.skipped_because or f"The run is {progress.state}."


def _work(
    work: Callable[[Context], None], workspace: Workspace, run: Run, tracker: Tracker, reporters: Reporters
) -> None:
    progress, tracked = run.record.progress, tracker.pipeline_run
    try:
        keep_reserve(workspace.root)
        tracked.set_state("running")
        tracked.set_tags({"reprise.folder": run.folder, "reprise.flow_run": runtime.flow_run.id})
        tracked.set_tags(mlflow_tags(run.record))
        code = store_code(workspace)
        work(Context(workspace, run, code, reporters.mlflow, tracked, reporters.publisher, reporters.notices))
        progress.state = "completed"
    except Skipped as reason:
        progress.state, progress.skipped_because = "skipped", str(reason)
        log_info("run", f"skipped. {reason}")
    except BaseException as error:
        progress.state = state_after(error)
        if isinstance(error, Exception):
            progress.failure = progress.failure or describe_failure(error, stage=None)
            if problem := explain_full_disk(error):
                progress.failure.message = without_secrets(problem)
            is_ours = problem or isinstance(error, RepriseError)
            get_run_logger().error(
                "%s", describe_ending(progress) if is_ours else without_secrets(traceback.format_exc())
            )


def _ending(run: Run) -> Ending:
    progress = run.record.progress
    message = describe_ending(progress)
    if progress.state == "failed":
        return Failed(message=message)
    if progress.state == "cancelled":
        return Cancelled(message=message)
    return Completed(
        name="Skipped" if progress.state == "skipped" else "Completed", message=message, data=run.summary()
    )


def _remove_if_empty(folder: Path) -> None:
    if [each.name for each in folder.glob("*")] == ["lock"]:
        (folder / "lock").unlink()
        folder.rmdir()
