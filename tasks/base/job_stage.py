"""Stages whose work is a Ray job: submitting it, following it, and relaying its events and logs."""

import time
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from prefect import get_run_logger

from reprise.artifacts.errors import EngineError, RepriseError, TransientError
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt, Job
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.runs import SubmittedJob
from reprise.engines.pools.jobs_api import JobStatus
from reprise.engines.system.processes import last_error
from reprise.tasks.base.context import Context, JobPool, OutputT
from reprise.tasks.base.stage import Stage, state_after

_POLL_SECONDS = 0.5
_RELAY_SECONDS = 10
# Prefect keeps logs in its database, and an engine can write megabytes in a minute.
_MOST_BYTES = 4000


class EngineLogs:
    """Copies the end of each engine's log file to the flow run's log in Prefect."""

    def __init__(self, folder: Path, *, from_start: bool) -> None:
        self._folder = folder
        self._cursors = {} if from_start else {log: log.stat().st_size for log in folder.glob("*.log")}
        self._next_relay = 0.0

    def relay(self, *, now: bool = False) -> None:
        if now or time.monotonic() >= self._next_relay:
            self._next_relay = time.monotonic() + _RELAY_SECONDS
            for log in sorted(self._folder.glob("*.log")):
                if text := self.read_new(log):
                    get_run_logger().info("%s:\n%s", log.name, text)

    def read_new(self, log: Path) -> str:
        """Whole lines only, since a secret that is cut in two would not be recognised."""
        cursor = self._cursors.get(log, 0)
        with log.open("rb") as file:
            start = file.seek(max(cursor, log.stat().st_size - _MOST_BYTES))
            unread = file.read(_MOST_BYTES)
        lines = unread[: unread.rfind(b"\n") + 1]
        self._cursors[log] = start + len(lines) if lines else cursor
        if lines and start > cursor:
            lines = f"[more in {log}]\n".encode() + lines.partition(b"\n")[2]
        # PostgreSQL refuses a null character.
        return without_secrets(lines.decode(errors="replace").replace("\0", "")).rstrip()


class JobStage(Stage[OutputT]):
    """A stage whose work is a Ray job. The job outlives a killed flow, and a retry attaches to it."""

    module: ClassVar[str]
    """The module of engines/jobs/ that the job runs."""

    @classmethod
    def run_in(cls, context: Context) -> None:
        cls(context, context.pool).run()

    def __init__(self, context: Context, pool: JobPool) -> None:
        super().__init__(context)
        self.pool = pool

    @abstractmethod
    def job(self) -> Job:
        """The settings that the job reads."""

    def output_of(self, result: dict[str, Any]) -> OutputT:
        return self.output_type.model_validate(result)

    def on_metrics(self, event: Event) -> None:
        """Called for each new event with metrics, which MLflow gets in any case."""

    def on_cancel(self, attempt: Attempt) -> None:
        """The job is ended when this returns."""

    def prepare(self) -> None:
        if self._last_job().has_unread_result:
            return
        earlier = SubmittedJob.latest(self.context.run.folder)
        # A killed flow's job is about to be ended if it has other settings, or has been told to stop.
        is_ended = earlier and (earlier.stage_folder != self.folder or earlier.attempt.stop.exists())
        if earlier and is_ended and (step := earlier.let_save(self.recipe.recovery.cancel_seconds)):
            self.log_info(f"the run's earlier job has saved step {step}, and stopped")
        self.pool.take()

    def produce(self) -> OutputT:
        return self.pool.despite_preemption(self._run_job)

    def _run_job(self) -> OutputT:
        number = Attempt.count(self.logs)
        # A job may have kept running while its flow was dead.
        for earlier in range(1, number + 1):
            for event in self._attempt(earlier).events.read_new():
                self._track(event)
        last = self._last_job()
        live = [] if last.has_unread_result else self.pool.api.live_jobs()  # of this run alone
        if last.has_unread_result and (result := last.ending):
            self.log_info("the job finished while nothing was following it, so its result is used")
            last.awaited.unlink()
            return self.output_of(result.values)
        if attaches := self._job_id(number) in live and not self._attempt(number).stop.exists():
            self.log_info("attaching to the job, which is still running")
        else:
            self.pool.api.end(live)  # a crashed flow's job, with other settings or told to stop
            number += 1
            self._submit(number)
        logs = EngineLogs(self._attempt(number).folder, from_start=not attaches)
        try:
            return self._follow(self._attempt(number), self._job_id(number), logs)
        finally:
            logs.relay(now=True)

    def _job_id(self, number: int) -> str:
        return f"{self.context.run.id}-{self.name}-{self.fingerprint}-{number}"

    def _attempt(self, number: int) -> Attempt:
        return Attempt.numbered(self.logs, number)

    def _last_job(self) -> SubmittedJob:
        return SubmittedJob(self._attempt(Attempt.count(self.logs)))

    def _submit(self, number: int) -> None:
        attempt = self._attempt(number)
        self.job().write(attempt.spec)
        SubmittedJob(attempt).awaited.touch()
        self.pool.submit(self._job_id(number), f"reprise.engines.jobs.{self.module}", attempt)

    def _follow(self, attempt: Attempt, job_id: str, logs: EngineLogs) -> OutputT:
        self.tracked.set_tags({"reprise.job": job_id, "reprise.log": attempt.log})
        # The job bounds each of its own waits. This bounds the job, should it freeze as a whole.
        timeout, last_heard, outcome = 3 * self.recipe.pool.timeout_seconds, time.monotonic(), None
        last_reply = last_heard
        try:
            while True:
                status: JobStatus | None = JobStatus("RUNNING", "")
                try:
                    status, last_reply = self.pool.api.poll(job_id), time.monotonic()
                except RepriseError:  # a job that still writes its events is healthy, whatever Ray's API says
                    is_silent = time.monotonic() - max(last_reply, last_heard) > self.pool.api.retry_seconds
                    if is_silent or self.pool.preemption():
                        raise
                for event in self.relay_events(attempt):
                    last_heard = time.monotonic()
                    outcome = event if event.kind in ("result", "error") else outcome
                logs.relay()
                if status is None or status.ended:
                    break
                if time.monotonic() - last_heard > timeout:
                    raise EngineError(f"The {self.name} job has reported nothing for {timeout} s.", attempt.log)
                time.sleep(_POLL_SECONDS)
        except BaseException as error:
            if state_after(error) == "cancelled":
                self.on_cancel(attempt)
            elif state_after(error) == "skipped":  # the pool may stay for another run
                self.pool.api.end([job_id])
            if not isinstance(error, TransientError):  # else the job may yet finish, and the next try uses its result
                SubmittedJob(attempt).awaited.unlink(missing_ok=True)
            raise
        SubmittedJob(attempt).awaited.unlink(missing_ok=True)

        if outcome is None:
            ray_says = status.message.strip().partition("\n")[0] if status else "Ray has lost it."
            raise EngineError(f"The job ended without a result. {ray_says} {last_error(attempt.log)}", attempt.log)
        if outcome.kind == "error":
            raise EngineError(outcome.message, outcome.log or attempt.log)
        return self.output_of(outcome.values)

    def relay_events(self, attempt: Attempt) -> list[Event]:
        list(attempt.folder.iterdir())  # refreshes NFS's cache, which would hide a new events file
        for event in (events := attempt.events.read_new()):
            self._track(event)
            if event.kind == "progress":
                self.log_info(event.message)
            elif event.kind in ("warning", "alarm"):
                self.log_warning(event.message)
            elif event.kind == "metrics":
                self.on_metrics(event)
        return events

    def _track(self, event: Event) -> None:
        """Records an event for MLflow and the webhook: once, however often it is read."""
        if event.kind == "metrics":
            self.tracked.log_curves(event.values, at=event.time, step=event.step)
        elif event.kind == "started":
            self.tracked.undo_curves(after=event.step, at=event.time)
        elif event.kind == "alarm":
            name = event.values["name"]
            if self.tracked.log_curves({f"alarm/{name}": 1}, at=event.time, step=event.step):
                self.tracked.set_tags({f"alarm.{name}": event.message})
                self.context.notices.add("alarm", event.message, alarm=name, step=event.step)
