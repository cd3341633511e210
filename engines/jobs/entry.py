"""What every job does around its work: holds the pool's lease, and reports its result or its error."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from reprise.artifacts.errors import RepriseError
from reprise.artifacts.formats.events import Event
from reprise.artifacts.formats.jobs import Attempt, Job
from reprise.artifacts.formats.outputs import Output
from reprise.engines.accelerators import find_accelerator
from reprise.engines.system.leases import Lease
from reprise.engines.system.log_redaction import hide_secrets_in_output

JobT = TypeVar("JobT", bound=Job)
_THREADS = 1024
_EXIT_SECONDS = 10


class _Threads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. One that hangs, as on a lost disk, must not keep the job from ending."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=cancel_futures)


def allow_many_threads() -> None:
    asyncio.get_running_loop().set_default_executor(_Threads(_THREADS))


def run_job(kind: type[JobT], work: Callable[[JobT, Attempt], Awaitable[Output]]) -> None:
    """The arguments are the attempt's folder and the lease. The job thus keeps its pool if the flow dies."""
    hide_secrets_in_output()
    attempt, exit_code = Attempt(Path(sys.argv[1])), 1

    async def with_threads() -> Output:
        allow_many_threads()
        job = kind.read(attempt.spec)
        find_accelerator(job.pool.accelerator).prepare_driver()
        return await work(job, attempt)

    with Lease(Path(sys.argv[2])).held():
        try:
            output = asyncio.run(with_threads())
            attempt.events.append(Event(kind="result", values=output.model_dump(mode="json")))
            exit_code = 0
        except Exception as error:
            message = str(error) if isinstance(error, RepriseError) else f"{type(error).__name__}: {error}"
            attempt.events.append(Event(kind="error", message=message, log=getattr(error, "log", None)))
            raise
        finally:
            last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [exit_code])
            last_resort.daemon = True
            last_resort.start()
