"""An SGLang server in a child process. It signals its parent when it fails, so it gets a group of its own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

import httpx

from reprise.engines.accelerators import find_accelerator
from reprise.engines.generators.base import GeneratorSettings
from reprise.engines.processes import ProcessId, end_processes, reserved_ports, spawn, wait_until_ready

ACCELERATOR_VARIABLE = "REPRISE_ACCELERATOR"
# SGLang shortens an answer that would come within a few tokens of its context length.
CONTEXT_MARGIN = 8


class SglangServer:
    def __init__(self, settings: GeneratorSettings, host: str) -> None:
        """Starts the server, and returns before it is ready."""
        self._settings = settings
        self._scratch = tempfile.mkdtemp(prefix="reprise-sglang-")
        self._reservation = ExitStack()
        (port,) = self._reservation.enter_context(reserved_ports(1, host))
        self.url = f"http://{host}:{port}"
        command = [sys.executable, "-m", "reprise.engines.generators.sglang.launch", *self._flags(host, port)]
        self._child = spawn(command, settings.log, self._environment(host), stdin=subprocess.PIPE)
        self.process = ProcessId.of(self._child.pid)

    def wait_until_ready(self) -> str:
        settings = self._settings
        wait_until_ready("SGLang", self._is_ready, self.process, settings.log, settings.timeout_seconds)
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

    def _is_ready(self) -> bool:
        try:
            return httpx.get(f"{self.url}/health", timeout=5, trust_env=False).is_success
        except httpx.TransportError:
            return False

    def _flags(self, host: str, port: int) -> list[str]:
        settings = self._settings
        return [
            f"--model-path={settings.model}",
            f"--dtype={settings.precision}",
            f"--host={host}",
            f"--port={port}",
            f"--context-length={settings.context_tokens + CONTEXT_MARGIN}",
            f"--max-total-tokens={settings.cache_tokens}",
            f"--tp-size={settings.tensor}",
            f"--load-format={'dummy' if settings.starts_empty else 'auto'}",
            f"--max-running-requests={settings.concurrency + 1}",  # a probe need not wait for an answer to end
            f"--watchdog-timeout={settings.timeout_seconds}",
            "--weight-version=0",
            "--skip-tokenizer-init",
            # A server that cannot bind its port would wait minutes for its own warm-up request.
            "--skip-server-warmup",
            "--log-level-http=warning",
            *find_accelerator(settings.accelerator).sglang_flags(settings.releases_memory),
        ]

    def _environment(self, host: str) -> dict[str, str]:
        settings, accelerator = self._settings, find_accelerator(self._settings.accelerator)
        return {
            **os.environ,
            **accelerator.environment(settings.busy_processes),
            **accelerator.sglang_environment(settings.tensor),
            ACCELERATOR_VARIABLE: settings.accelerator,
            "SGLANG_HOST_IP": host,
            # Its own torch store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._scratch}/store",
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            # With these dumps, a crashed server lingers for a minute.
            "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
            "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": self._scratch,
        }
