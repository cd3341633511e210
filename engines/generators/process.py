"""A generator's server in a child process. An engine may signal its parent when it fails, so it gets its own group."""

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
from typing import ClassVar

from reprise.artifacts.errors import EngineError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.generators.base import GeneratorSettings
from reprise.engines.generators.keys import KEY_VARIABLE, key_header
from reprise.engines.health import answers_on
from reprise.engines.processes import (
    ProcessId,
    end_processes,
    folder_for_sockets,
    reserved_ports,
    spawn,
    wait_until_ready,
)
from reprise.engines.variables import unless_fixed


class ServerProcess(ABC):
    title: ClassVar[str]

    def __init__(self, settings: GeneratorSettings, host: str) -> None:
        """Starts the server, and returns before it is ready."""
        self._settings = settings
        self._scratch = str(folder_for_sockets(f"reprise-{self.title.lower()}-"))
        self._reservation = ExitStack()
        (port,) = self._reservation.enter_context(reserved_ports(1, host))
        self.url = f"http://{host}:{port}"
        accelerator = find_accelerator(settings.accelerator)
        arguments, own = self._command(host, port)
        variables = {
            **accelerator.environment(settings.busy_processes),
            **(accelerator.sharing_environment() if settings.shares_cores else {}),
            **own,
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": self._scratch,
        }
        environment = {**os.environ, **unless_fixed(variables), KEY_VARIABLE: settings.key}
        self._child = spawn([sys.executable, "-m", *arguments], settings.log, environment, stdin=subprocess.PIPE)
        self.process = ProcessId.of(self._child.pid)

    @abstractmethod
    def _command(self, host: str, port: int) -> tuple[list[str], dict[str, str]]:
        """The module with its arguments, and the engine's own variables."""

    def wait_until_ready(self) -> str:
        is_ready = partial(answers_on, f"{self.url}/health", key_header(self._settings.key))
        wait_until_ready(self.title, is_ready, self.process, self._settings.log, self._settings.timeout_seconds)
        if answers_on(f"{self.url}/health"):  # a release that we have not seen may serve in another way
            raise EngineError(
                f"{self.title} answers without its key. Use an image with a pinned release.", self._settings.log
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
    """In the child. Its whole group ends when it does, or when the owner does."""
    # The owner holds the other end of standard input, which closes however the owner dies. A thread would not do
    # to watch it: Ray kills the children of an actor that ends, and leaves theirs, which hold the devices' memory.
    subprocess.Popen(["sh", "-c", "read -r _; kill -s KILL 0"])
    try:
        serve()
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # a plain exit would wait for ever for the children that are alive
