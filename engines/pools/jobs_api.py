"""Ray's Jobs API, over plain HTTP: the two sides need not have the same Ray, and every call has a deadline."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from reprise.artifacts.errors import EngineError, TransientError

_LIVE = ("PENDING", "RUNNING")
_RUN_KEY = "reprise.run"
_STOP_SECONDS = 20
# Ray answers before the agent that runs its jobs has started, and waits only 10 s for that.
_NO_AGENT, _AGENT_SECONDS = "No available agent to submit job", 120
_MOST_NODES = 10_000
_TOKEN_REFUSED = (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
_GATEWAY_FAULTS = (httpx.codes.BAD_GATEWAY, httpx.codes.SERVICE_UNAVAILABLE, httpx.codes.GATEWAY_TIMEOUT)


class TokenRefused(EngineError):
    pass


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
        """With `run`, it marks the jobs that it submits, and lists no others."""
        self.address = address
        self.patience = 0.0
        """For how many seconds a question is repeated. A moment's outage of the network must not end a run."""
        self._log = log
        self._marks = {_RUN_KEY: run} if run else {}
        # A cluster that wants no token refuses one.
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=address, headers=headers, timeout=60, trust_env=False)

    def is_ready(self) -> bool:
        try:
            return self._http.get("/api/jobs/", timeout=5).is_success
        except httpx.TransportError:
            return False

    def submit(self, job_id: str, shell_line: str, runtime_env: Mapping[str, Any]) -> None:
        job = {"submission_id": job_id, "entrypoint": shell_line, "runtime_env": runtime_env, "metadata": self._marks}
        deadline = time.monotonic() + _AGENT_SECONDS
        while True:
            try:
                self._request("POST", "/api/jobs/", json=job)
                return
            except EngineError as error:
                if _NO_AGENT not in str(error) or time.monotonic() >= deadline:
                    raise
            time.sleep(0.5)

    def status(self, job_id: str) -> JobStatus | None:
        """None for a job that this cluster does not know."""
        job = self._request("GET", f"/api/jobs/{job_id}", may_be_missing=True)
        return JobStatus(job["status"], job.get("message") or "", job.get("driver_exit_code")) if job else None

    def live_jobs(self) -> list[str]:
        return [
            job["submission_id"]
            for job in self._request("GET", "/api/jobs/", timeout=10)
            if job["submission_id"] and job["status"] in _LIVE
            if self._marks.items() <= (job.get("metadata") or {}).items()
        ]

    def live_nodes(self) -> list[Node]:
        listed = self._request("GET", "/api/v0/nodes", params={"limit": _MOST_NODES}, timeout=10)
        nodes = listed["data"]["result"]["result"]
        return [Node(node["resources_total"], node["labels"]) for node in nodes if node["state"] == "ALIVE"]

    def nodes(self) -> int:
        """How many are alive."""
        return len(self.live_nodes())

    def stop(self, job_id: str) -> None:
        self._request("POST", f"/api/jobs/{job_id}/stop", timeout=10)

    def end(self, job_ids: Sequence[str]) -> None:
        """Stops the jobs, and returns when they have stopped."""
        for job_id in job_ids:
            self.stop(job_id)
        for job_id in job_ids:
            self.wait(job_id, _STOP_SECONDS)

    def wait(self, job_id: str, seconds: float) -> JobStatus | None:
        deadline = time.monotonic() + seconds
        while (status := self.status(job_id)) and not status.ended:
            if time.monotonic() > deadline:
                problem = f"Ray's job {job_id} is still {status.status.lower()} after {seconds:.0f} s."
                raise EngineError(f"{problem} {status.message}", self._log)
            time.sleep(0.25)
        return status

    def _request(self, method: str, route: str, *, may_be_missing: bool = False, **options: Any) -> Any:
        response = self._response(method, route, options)
        if response.status_code == httpx.codes.NOT_FOUND and may_be_missing:
            return None
        if response.status_code in _TOKEN_REFUSED:
            raise TokenRefused(f"Ray at {self.address} refuses access, with HTTP {response.status_code}.", self._log)
        if not response.is_success:
            answer = f"HTTP {response.status_code} {' '.join(response.text.split())[-500:]}"
            kind = TransientError if response.status_code in _GATEWAY_FAULTS else EngineError
            raise kind(f"Ray at {self.address} refused {method} {route}: {answer}", self._log)
        try:
            return response.json()
        except ValueError:
            raise EngineError(f"What answers at {self.address} is not Ray's Jobs API.", self._log) from None

    def _response(self, method: str, route: str, options: dict[str, Any]) -> httpx.Response:
        deadline = time.monotonic() + (self.patience if method == "GET" else 0)
        while True:
            try:
                response = self._http.request(method, route, **options)
                if response.status_code not in _GATEWAY_FAULTS or time.monotonic() >= deadline:
                    return response
            except httpx.TransportError as error:
                if time.monotonic() >= deadline:
                    raise TransientError(f"Ray at {self.address} does not answer: {error}", self._log) from None
            time.sleep(0.5)
