"""A generator's server in a child process: the owner's side (`ServerProcess`), and the child's (`serve_for_owner`).

The child has a process group of its own, because an engine may signal its parent when it fails.
"""

import os
import shutil
import signal
import subprocess
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from reprise.artifacts.errors import EngineError
from reprise.artifacts.recipe.sections.base import RawSettings
from reprise.engines.accelerators import find_accelerator, worker_environment
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.system.access import KEY_VARIABLE, is_healthy, key_header
from reprise.engines.system.processes import (
    ProcessId,
    end_processes,
    folder_for_sockets,
    reserved_ports,
    spawn,
    unless_fixed,
    wait_until_ready,
)

_START_VARIABLE = "REPRISE_GENERATOR_START"


class Start(BaseModel):
    """What every process of a server needs besides its flags. It travels in an environment variable."""

    accelerator: str
    host: str
    port: int
    cache_tokens: int | None
    timeout_seconds: int
    raw: RawSettings
    scratch: str

    @classmethod
    def of_this_process(cls) -> "Start":
        return cls.model_validate_json(os.environ[_START_VARIABLE])


class ServerProcess(ABC):
    title: ClassVar[str]

    def __init__(self, settings: GeneratorSettings, host: str) -> None:
        """Starts the server, and returns before it is ready."""
        self._settings = settings
        self._scratch = str(folder_for_sockets(f"reprise-{self.title.lower()}-"))
        self._reservation = ExitStack()
        (port,) = self._reservation.enter_context(reserved_ports(1, host))
        self.url = f"http://{host}:{port}"
        arguments, own = self._command(host, port)
        start = Start(
            accelerator=settings.accelerator,
            host=host,
            port=port,
            cache_tokens=settings.fixed_cache_tokens,
            timeout_seconds=settings.timeout_seconds,
            raw=settings.raw,
            scratch=self._scratch,
        )
        accelerator = find_accelerator(settings.accelerator)
        variables = {
            **worker_environment(accelerator, settings.busy_processes, settings.shares_cores),
            **own,
            _START_VARIABLE: start.model_dump_json(),
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": self._scratch,
        }
        environment = {**os.environ, **unless_fixed(variables), KEY_VARIABLE: settings.key}
        # The engines compile kernels as they start, and look for the environment's `ninja` on PATH.
        environment["PATH"] = os.pathsep.join([*os.get_exec_path(environment), str(Path(sys.executable).parent)])
        self._child = spawn([sys.executable, "-m", *arguments], settings.log, environment, stdin=subprocess.PIPE)
        self.process = ProcessId.of(self._child.pid)

    @staticmethod
    @abstractmethod
    def variables(accelerator: Accelerator) -> dict[str, str]:
        """Those with which the engine is imported, for one rank."""

    @abstractmethod
    def _command(self, host: str, port: int) -> tuple[list[str], dict[str, str]]:
        """The module with its arguments, and the engine's own variables."""

    def wait_until_ready(self) -> str:
        is_ready = partial(is_healthy, f"{self.url}/health", key_header(self._settings.key))
        wait_until_ready(self.title, is_ready, self.process, self._settings.log, self._settings.timeout_seconds)
        if is_healthy(f"{self.url}/health"):  # a release that we have not seen may serve in another way
            raise EngineError(
                f"{self.title} replies without its key. Use an image with a pinned release.", self._settings.log
            )
        return self.url

    def stop(self) -> None:
        # It keeps no state, and SIGTERM would make it wait for unfinished requests.
        if process := self.process.find():
            end_processes([process], patience=0)
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.communicate()
        self._reservation.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def serve_for_owner(serve: Callable[[], None]) -> None:
    """Runs `serve` in the child, whose whole process group ends when that returns or when the owner dies."""
    # The owner holds the other end of standard input, which closes however the owner dies. A thread would not do
    # to watch it: Ray kills the children of an actor that ends, and leaves theirs, which hold the devices' memory.
    subprocess.Popen(["sh", "-c", "read -r _; kill -s KILL 0"])
    try:
        serve()
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # a plain exit would wait for ever for the children that are alive
