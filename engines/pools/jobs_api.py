"""Ray's Jobs API, over plain HTTP: the two sides need not have the same Ray, and every call has a deadline."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from reprise.artifacts.errors import EngineError

_LIVE = ("PENDING", "RUNNING")


class JobStatus(NamedTuple):
    status: str
    message: str

    @property
    def ended(self) -> bool:
        return self.status not in _LIVE


class JobsApi:
    def __init__(self, address: str, token: str, log: Path) -> None:
        self._log = log
        self.address = address
        self._http = httpx.Client(
            base_url=address, headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False
        )

    def is_ready(self) -> bool:
        try:
            return self._http.get("/api/jobs/", timeout=5).is_success
        except httpx.TransportError:
            return False

    def submit(self, job_id: str, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
        self._request(
            "POST",
            "/api/jobs/",
            json={
                "submission_id": job_id,
                "entrypoint": f"exec {shlex.join(command)} >> {shlex.quote(str(log))} 2>&1",
                "runtime_env": {"env_vars": dict(environment)},
            },
        )

    def status(self, job_id: str) -> JobStatus | None:
        """None for a job that this cluster does not know."""
        job = self._request("GET", f"/api/jobs/{job_id}")
        return JobStatus(job["status"], job.get("message") or "") if job else None

    def live_jobs(self) -> list[str]:
        jobs = self._request("GET", "/api/jobs/")
        return [job["submission_id"] for job in jobs if job["submission_id"] and job["status"] in _LIVE]

    def nodes(self) -> int:
        """How many are alive."""
        listed = self._request("GET", "/api/v0/nodes")["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in listed)

    def stop(self, job_id: str) -> None:
        self._request("POST", f"/api/jobs/{job_id}/stop")

    def _request(self, method: str, route: str, **options: Any) -> Any:
        try:
            response = self._http.request(method, route, **options)
        except httpx.TransportError as error:
            raise EngineError(f"Ray at {self.address} does not answer: {error}", self._log) from None
        if response.status_code == httpx.codes.NOT_FOUND and method == "GET":
            return None
        if not response.is_success:
            raise EngineError(f"Ray refused {method} {route}: {response.text.strip()[-500:]}", self._log)
        return response.json()
