"""A client of Ray's Jobs API. It uses plain HTTP, so the control plane needs no Ray, and every call has a timeout."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from tenacity import Retrying, retry_base, retry_if_exception, retry_if_exception_type, stop_after_delay, wait_fixed

from reprise.artifacts.errors import EngineError, TransientError

_LIVE = ("PENDING", "RUNNING")
_RUN_KEY = "reprise.run"
_STOP_SECONDS = 20
# Ray replies before the agent that runs its jobs has started, and waits only 10 s for that.
_NO_AGENT, _AGENT_SECONDS = "No available agent to submit job", 120
_MOST_NODES = 10_000
_TOKEN_REFUSED = (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
_GATEWAY_FAULTS = (httpx.codes.BAD_GATEWAY, httpx.codes.SERVICE_UNAVAILABLE, httpx.codes.GATEWAY_TIMEOUT)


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
    def __init__(self, address: str, token: str | None, log: Path | None = None, run: str | None = None) -> None:
        """With `run`, it tags the jobs that it submits with that id, and lists only those."""
        self.address = address
        self.retry_seconds = 0.0
        """For how long a failed GET is retried, so that a short outage of the network does not end a run."""
        self._log = log
        self._tags = {_RUN_KEY: run} if run else {}
        # A cluster that wants no token refuses one.
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=address, headers=headers, timeout=60, trust_env=False)

    def is_ready(self) -> bool:
        try:
            return self._http.get("/api/jobs/", timeout=5).is_success
        except httpx.TransportError:
            return False

    def submit(self, job_id: str, shell_line: str, runtime_env: Mapping[str, Any]) -> None:
        job = {"submission_id": job_id, "entrypoint": shell_line, "runtime_env": runtime_env, "metadata": self._tags}
        without_agent = retry_if_exception(lambda error: _NO_AGENT in str(error))
        _retrying(without_agent, _AGENT_SECONDS)(self._request, "POST", "/api/jobs/", json=job)

    def status(self, job_id: str) -> JobStatus | None:
        """None for a job that this cluster does not know."""
        job = self._request("GET", f"/api/jobs/{job_id}", may_be_missing=True)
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

    def _request(self, method: str, route: str, *, may_be_missing: bool = False, **options: Any) -> Any:
        seconds = self.retry_seconds if method == "GET" else 0
        reply = _retrying(retry_if_exception_type(TransientError), seconds)(self._send, method, route, options)
        if reply.status_code == httpx.codes.NOT_FOUND and may_be_missing:
            return None
        if reply.status_code in _TOKEN_REFUSED:
            raise TokenRefused(f"Ray at {self.address} refuses access, with HTTP {reply.status_code}.", self._log)
        if not reply.is_success:
            raise EngineError(self._refusal(method, route, reply), self._log)
        try:
            return reply.json()
        except ValueError:
            raise EngineError(f"What answers at {self.address} is not Ray's Jobs API.", self._log) from None

    def _send(self, method: str, route: str, options: dict[str, Any]) -> httpx.Response:
        try:
            reply = self._http.request(method, route, **options)
        except httpx.TransportError as error:
            raise TransientError(f"Ray at {self.address} does not answer: {error}", self._log) from None
        if reply.status_code in _GATEWAY_FAULTS:
            raise TransientError(self._refusal(method, route, reply), self._log)
        return reply

    def _refusal(self, method: str, route: str, reply: httpx.Response) -> str:
        text = " ".join(reply.text.split())[-500:]
        return f"Ray at {self.address} refused {method} {route}: HTTP {reply.status_code} {text}"


def _retrying(condition: retry_base, seconds: float) -> Retrying:
    return Retrying(retry=condition, stop=stop_after_delay(seconds), wait=wait_fixed(0.5), reraise=True)
