"""What every job does around its work: holds the pool's lease, and reports its result or its error."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from reprise.artifacts.errors import RepriseError
from reprise.artifacts.events import Event
from reprise.artifacts.jobs import Attempt, Job
from reprise.artifacts.outputs import Output
from reprise.engines.leases import Lease

JobT = TypeVar("JobT", bound=Job)


def run_job(kind: type[JobT], work: Callable[[JobT, Attempt], Output]) -> None:
    """The arguments are the attempt's folder and the lease. The job thus keeps its pool if the flow dies."""
    attempt = Attempt(Path(sys.argv[1]))
    with Lease(Path(sys.argv[2])).held():
        try:
            output = work(kind.read(attempt.spec), attempt)
        except Exception as error:
            message = str(error) if isinstance(error, RepriseError) else f"{type(error).__name__}: {error}"
            attempt.events.append(Event(kind="error", message=message, log=getattr(error, "log", None)))
            raise
        attempt.events.append(Event(kind="result", values=output.model_dump(mode="json")))
