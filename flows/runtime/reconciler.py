"""The reconciler: closes the record and delivers the ending of a flow that was killed, or that ended in an outage."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.objects import State, StateType
from prefect.exceptions import ObjectNotFound

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.documents import DamagedError
from reprise.artifacts.files.locks import locked
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.runs import RECORD, Run, run_lock
from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.journal import Journal, Tracker
from reprise.artifacts.tracking.server import JournalSender, MlflowServer
from reprise.artifacts.tracking.webhook import WebhookOutbox
from reprise.engines.pools.backends import release_pools
from reprise.engines.pools.base import pool_lease
from reprise.flows.runtime.attempts import close_record, describe_ending
from reprise.flows.runtime.cancellation import CANCELS
from reprise.flows.runtime.outbox import OutboxEntry, collector_lock, lock_of, pending_entries, remove_entry
from reprise.tasks.base.prefect_ui import ArtifactPublisher

_GIVE_UP_SECONDS = 7 * 24 * 3600
_LONGEST_WAIT_SECONDS = 60
_STATES = {
    "completed": (StateType.COMPLETED, "Completed"),
    "skipped": (StateType.COMPLETED, "Skipped"),
    "failed": (StateType.FAILED, "Failed"),
    "cancelled": (StateType.CANCELLED, "Cancelled"),
}


def reconcile(root: str, own_locks: Sequence[str], release_servers: Callable[[], None]) -> None:
    workspace = Workspace(Path(root))
    for file in [Path(lock).with_suffix(".json") for lock in own_locks] or pending_entries(workspace):
        _try_to_deliver(workspace, file)
    release_servers()
    seconds = 1
    with suppress(BlockingIOError), locked(collector_lock(workspace), wait=False):
        while entries := pending_entries(workspace):
            time.sleep(seconds := min(2 * seconds, _LONGEST_WAIT_SECONDS))
            for file in entries:
                _try_to_deliver(workspace, file)


def _try_to_deliver(workspace: Workspace, file: Path) -> None:
    with suppress(BlockingIOError), locked(lock_of(file), wait=False):
        try:
            entry = OutboxEntry.read(file)
        except (FileNotFoundError, DamagedError):
            return remove_entry(file)
        entry.file, folder, notices = file, workspace.runs / entry.run, WebhookOutbox(workspace.notices, entry.run)
        mlflow = MlflowServer.from_environment()
        deliveries: list[Callable[[], None]] = [
            partial(_close, folder, entry, notices),
            JournalSender(Journal(folder), mlflow, _log_info).send,
            partial(notices.send, _log_info),
            partial(_tell_prefect, entry, mlflow),
        ]
        failures = [deliver for deliver in deliveries if not _succeeds(deliver)]
        if not failures or time.time() - file.stat().st_mtime > _GIVE_UP_SECONDS:
            remove_entry(file)


def _close(folder: Path, entry: OutboxEntry, notices: WebhookOutbox) -> None:
    if entry.ending or not (folder / RECORD).exists():
        return
    run = Run.open(folder)
    if run.record.progress.attempt != entry.attempt or run.record.progress.ended:
        return
    deadline = time.monotonic() + run.record.recipe.recovery.cancel_seconds
    while (
        run.record.progress.is_stopping and pool_lease(run.cluster_folder).is_wanted() and time.monotonic() < deadline
    ):
        time.sleep(1)  # the job writes its last checkpoint
    is_cancelled = run.record.progress.is_stopping or _was_cancelled(entry)
    with suppress(InputError), run_lock(folder):  # a retry that has begun closes the record itself
        run = Run.open(folder)
        if (progress := run.record.progress).attempt == entry.attempt:
            progress.is_stopping = is_cancelled
            if progress.state != "running" or is_cancelled:  # else it is a crash
                entry.ending = progress
            if is_cancelled:
                release_pools(run.cluster_folder, _log_info)
            close_record(run, Tracker(folder), notices)
            entry.save()


def _was_cancelled(entry: OutboxEntry) -> bool:
    with suppress(Exception), get_client(sync_client=True) as client:
        return client.read_flow_run(entry.flow_run).state_type in CANCELS
    return False


def _tell_prefect(entry: OutboxEntry, mlflow: MlflowServer) -> None:
    """A flow run that stays Running has no Retry button."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        found = client.read_flow_run(entry.flow_run)
        if found.run_count != entry.run_count or found.state_type in (StateType.SCHEDULED, StateType.PENDING):
            return  # it has been retried since
        publisher = ArtifactPublisher()
        publisher.wanted |= entry.artifacts
        publisher.link_to_mlflow(mlflow.page_of(entry.run))
        publisher.send(client, entry.flow_run)
        if entry.ending:
            (kind, name), message = _STATES[entry.ending.state], describe_ending(entry.ending)
        elif found.state and found.state.is_final():
            return
        else:
            kind, name = StateType.CRASHED, "Crashed"
            message = "The flow's process has died. Retry, or the same deployment run again, attaches to its job."
        if found.state_type != kind:
            client.set_flow_run_state(entry.flow_run, State(type=kind, name=name, message=message), force=True)


def _succeeds(deliver: Callable[[], None]) -> bool:
    try:
        deliver()
    except Exception as error:
        _log_info(f"{type(error).__name__}: {error}")
        return False
    return True


def _log_info(message: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), without_secrets(message)[:500], flush=True)
