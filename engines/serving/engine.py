"""Starts SGLang or vLLM on this machine's devices, without Ray. It ends when its owner does, even by a kill."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.serving import ServingSettings
from reprise.artifacts.store.code import store_code
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import find_accelerator
from reprise.engines.images.spec import environment_spec
from reprise.engines.images.virtualenv import ensure_environment
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.inference.base import CONTEXT_MARGIN, Generator, GeneratorSettings
from reprise.engines.models.config import read_model_config
from reprise.engines.pools.local import variables_without_ray
from reprise.engines.serving.host import SETTINGS_FILE, STATUS_FILE, HostSettings, HostStatus
from reprise.engines.system.access import KEY_VARIABLE
from reprise.engines.system.processes import ProcessId, end_processes, spawn, wait_until_ready

_STOP_SECONDS = 15


@dataclass(frozen=True)
class Engine:
    generator: Generator
    host: ProcessId
    log: Path

    @property
    def is_alive(self) -> bool:
        return self.host.find() is not None


def context_tokens(model: Path, settings: ServingSettings) -> int:
    """The most that a prompt and its response may have together."""
    return min(read_model_config(model).max_positions, settings.cache_tokens) - CONTEXT_MARGIN


@contextmanager
def running_engine(
    model: Path, settings: ServingSettings, workspace: Workspace, log_info: Callable[[str], None]
) -> Iterator[Engine]:
    accelerator, backend = find_accelerator(settings.pool.accelerator), GENERATORS[settings.backend]
    accelerator.local_devices(settings.tensor)
    workspace.logs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="serve-", dir=workspace.logs)).resolve()
    wanted = GeneratorSettings(
        model=model,
        accelerator=accelerator.name,
        precision=accelerator.fastest_precision() if settings.precision == "auto" else settings.precision,
        context_tokens=context_tokens(model, settings),
        cache_tokens=settings.cache_tokens,
        busy_processes=settings.tensor,
        timeout_seconds=settings.pool.timeout_seconds,
        log=folder / "generator.log",
        tensor=settings.tensor,
        concurrency=settings.concurrency,
        raw=settings.raw,
        backend=settings.backend,
    )
    HostSettings(settings=wanted).write(folder / SETTINGS_FILE)
    python = _python(settings, workspace, folder / "build.log", log_info)
    # Relative to the folder in which the processes run, since PYTHONPATH has no escape for a colon.
    variables = _variables(settings, os.path.relpath(store_code(workspace).resolve(), folder))
    log_info(f"starting {backend.server.title}")
    command = [str(python), "-m", "reprise.engines.serving.host", str(folder)]
    child = spawn(command, wanted.log, variables | {KEY_VARIABLE: wanted.key}, stdin=subprocess.PIPE)
    host = ProcessId.of(child.pid)
    try:
        yield Engine(backend.client(_url(host, wanted, folder / STATUS_FILE), wanted), host, wanted.log)
        has_failed = child.poll() is not None
    finally:
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_STOP_SECONDS)  # which closes the pipe
        if process := host.find():
            end_processes([process], patience=0)
    if not has_failed:
        shutil.rmtree(folder, ignore_errors=True)


def _url(host: ProcessId, wanted: GeneratorSettings, file: Path) -> str:
    title = GENERATORS[wanted.backend].server.title
    try:
        # Longer than the server's own deadline, whose error can say more.
        wait_until_ready(title, file.exists, host, wanted.log, wanted.timeout_seconds + 30)
    except EngineError:
        if not file.exists():
            raise
    if (status := HostStatus.read(file)).error:
        raise EngineError(status.error, wanted.log)
    return status.url


def _python(settings: ServingSettings, workspace: Workspace, log: Path, log_info: Callable[[str], None]) -> Path:
    image = settings.image
    if image.python and Path(image.python).is_file():  # or else it was a path on a cluster's nodes
        return Path(image.python)
    spec = environment_spec(settings.pool, image, settings.trainer, settings.backend)
    return ensure_environment(spec, workspace.images, log, log_info, image).python


def _variables(settings: ServingSettings, code: str) -> dict[str, str]:
    accelerator, variables = find_accelerator(settings.pool.accelerator), variables_without_ray(settings.pool, code)
    if name := accelerator.visible_devices_variable:
        # The emptiest, since the version that this one replaces is still running.
        devices = accelerator.detect()
        chosen = sorted(devices, key=lambda each: -(each.free_gib or 0))[: settings.tensor]
        variables[name] = ",".join(each.id for each in devices if each in chosen)
    return variables
