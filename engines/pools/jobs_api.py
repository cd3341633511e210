"""A client of Ray's Jobs API. It uses plain HTTP, so the control plane needs no Ray, and every call has a timeout."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from reprise.artifacts.errors import EngineError, RepriseError
from reprise.artifacts.faults import BRIEF_SECONDS, retried, service_error

_LIVE = ("PENDING", "RUNNING")
_RUN_KEY = "reprise.run"
_STOP_SECONDS = 20
# Ray replies before the agent that runs its jobs has started, and waits only 10 s for that.
_AGENT_SECONDS = 120
_EXISTS = "already exists"  # which Ray says with the status 500
_MOST_NODES = 10_000
_TOKEN_REFUSED = (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)


class TokenRefused(EngineError):
    """The cluster wants another token, or none."""


class JobTimeout(EngineError):
    """A job has not ended in the time that it was given."""


class JobStatus(NamedTuple):
    status: str
    message: str
    exit_code: int | None = None

    @property
    def ended(self) -> bool:
        return self.status not in _LIVE


class Node(NamedTuple):
    resources: Mapping[str, float]
    labels: Mapping[str, str]


class JobsApi:
    def __init__(
        self, address: str, token: str | None, log: Path | None = None, run: str | None = None, direct: bool = True
    ) -> None:
        """With `run`, it tags the jobs that it submits with that id, and lists only those.

        Unless it is `direct`, it follows the variables for proxies and certificates.
        """
        self.address = address
        self.retry_seconds = BRIEF_SECONDS
        """For how long a failed request is retried, so that a short outage of the network does not end a run."""
        self._log = log
        self._tags = {_RUN_KEY: run} if run else {}
        # A cluster that wants no token refuses one.
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=address, headers=headers, timeout=60, trust_env=not direct)

    def is_ready(self) -> bool:
        try:
            return self._http.get("/api/jobs/", timeout=5).is_success
        except httpx.TransportError:
            return False

    def submit(self, job_id: str, shell_line: str, runtime_env: Mapping[str, Any]) -> None:
        job = {"submission_id": job_id, "entrypoint": shell_line, "runtime_env": runtime_env, "metadata": self._tags}
        was_sent = False

        def send() -> None:
            nonlocal was_sent
            is_repeated, was_sent = was_sent, True
            try:
                self._send("POST", "/api/jobs/", json=job)
            except EngineError as error:
                if not (is_repeated and _EXISTS in str(error)):  # else only the reply to the first was lost
                    raise

        retried(send, max(self.retry_seconds, _AGENT_SECONDS))

    def status(self, job_id: str) -> JobStatus | None:
        """None for a job that this cluster does not know."""
        return retried(partial(self.poll, job_id), self.retry_seconds)

    def poll(self, job_id: str) -> JobStatus | None:
        """As `status`, with a single request."""
        job = self._send("GET", f"/api/jobs/{job_id}", may_be_missing=True, timeout=20)
        return JobStatus(job["status"], job.get("message") or "", job.get("driver_exit_code")) if job else None

    def live_jobs(self) -> list[str]:
        return [
            job["submission_id"]
            for job in self._request("GET", "/api/jobs/", timeout=10)
            if job["submission_id"] and job["status"] in _LIVE
            if self._tags.items() <= (job.get("metadata") or {}).items()
        ]

    def live_nodes(self) -> list[Node]:
        listed = self._request("GET", "/api/v0/nodes", params={"limit": _MOST_NODES}, timeout=10)
        nodes = listed["data"]["result"]["result"]
        return [Node(node["resources_total"], node["labels"]) for node in nodes if node["state"] == "ALIVE"]

    def stop(self, job_id: str) -> None:
        self._request("POST", f"/api/jobs/{job_id}/stop", timeout=10)

    def end(self, job_ids: Sequence[str]) -> None:
        """Stops the jobs, and returns when they have stopped."""
        for job_id in job_ids:
            self.stop(job_id)
        for job_id in job_ids:
            self.wait(job_id, _STOP_SECONDS)

    def wait(self, job_id: str, seconds: float) -> JobStatus | None:
        """The job's final status, or None if the cluster has lost it. Raises JobTimeout after `seconds`."""
        deadline = time.monotonic() + seconds
        while (status := self.status(job_id)) and not status.ended:
            if time.monotonic() > deadline:
                problem = f"Ray's job {job_id} is still {status.status.lower()} after {seconds:.0f} s."
                raise JobTimeout(f"{problem} {status.message}", self._log)
            time.sleep(0.25)
        return status

    def _request(self, method: str, route: str, **options: Any) -> Any:
        return retried(partial(self._send, method, route, **options), self.retry_seconds)

    def _send(self, method: str, route: str, *, may_be_missing: bool = False, **options: Any) -> Any:
        try:
            reply = self._http.request(method, route, **options)
        except httpx.TransportError as error:
            raise self._error(f"Ray at {self.address} does not answer: {error}.", error) from None
        if reply.status_code == httpx.codes.NOT_FOUND and may_be_missing:
            return None
        if reply.status_code in _TOKEN_REFUSED:
            raise TokenRefused(f"Ray at {self.address} refuses access, with HTTP {reply.status_code}.", self._log)
        if not reply.is_success:
            text = " ".join(reply.text.split())[-500:].rstrip(".")
            problem = f"Ray at {self.address} refused {method} {route}: HTTP {reply.status_code} {text}."
            raise EngineError(problem, self._log) if _EXISTS in text else self._error(problem, reply.status_code)
        try:
            return reply.json()
        except ValueError:
            raise EngineError(f"What answers at {self.address} is not Ray's Jobs API.", self._log) from None

    def _error(self, problem: str, cause: Exception | int) -> RepriseError:
        error = service_error(problem, cause, lasting=EngineError)
        error.log = self._log
        return error
