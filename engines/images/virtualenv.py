"""Builds a spec as a virtual environment, for the local pool."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files import write_text
from reprise.artifacts.locks import is_locked, locked
from reprise.artifacts.outputs import Environment
from reprise.engines.images.spec import EnvironmentSpec
from reprise.engines.processes import last_error, run_to_end

_BUILD_SECONDS = 3600
_FINISHED = "reprise-requirements.txt"
_OWN_SOURCES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_FIND_LINKS", "UV_TORCH_BACKEND")


def ensure_environment(spec: EnvironmentSpec, images: Path, log: Path, say: Callable[[str], None]) -> Environment:
    folder = images / spec.digest
    python = folder / "bin" / "python"
    lock_file = images / f"{spec.digest}.lock"
    if is_locked(lock_file):
        say("waiting for another run's build of the engine environment")
    with locked(lock_file) as lock:
        must_build = not ((folder / _FINISHED).exists() and python.exists())
        if must_build:
            say("building the engine environment, which later runs reuse")
            # A virtual environment cannot be moved, so it is built in place and marked last.
            shutil.rmtree(folder, ignore_errors=True)
            _build(spec, folder, log, lock)
            write_text(folder / _FINISHED, "\n".join([spec.torch, *spec.pinned, *spec.extra]) + "\n")
    return Environment(digest=spec.digest, python=python, built=must_build)


def uv_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """uv does not read pip's variables. Its own win where both are set."""
    translated = {}
    if environment.get("PIP_INDEX_URL") and "UV_INDEX_URL" not in environment:
        translated["UV_DEFAULT_INDEX"] = environment["PIP_INDEX_URL"]
    if environment.get("PIP_FIND_LINKS"):
        translated["UV_FIND_LINKS"] = ",".join(environment["PIP_FIND_LINKS"].split())
    return {**translated, **environment}


def _build(spec: EnvironmentSpec, folder: Path, log: Path, lock: int) -> None:
    environment = uv_environment(os.environ)
    uv = [find_uv_bin(), "--no-progress", "--color=never"]
    python, pins = str(folder / "bin" / "python"), log.with_name("pinned.txt")
    write_text(pins, "\n".join(spec.pinned) + "\n")
    # By name, in the log's folder where uv runs: it splits the paths of constraints at spaces.
    within_pins = f"--constraints={pins.name}"
    # Without bytecode, SGLang takes more than twice as long to start.
    install = [*uv, "pip", "install", "--compile-bytecode", "--python", python]

    def run(*command: str) -> None:
        # With the lock, so that nobody builds in the folder while a killed flow's uv still writes to it.
        if run_to_end(command, log, environment, _BUILD_SECONDS, inherit=[lock]):
            raise EngineError(f"The engine environment could not be built: {last_error(log)}", log)

    run(*uv, "venv", "--no-project", "--python", _interpreter(spec.pythons), str(folder))
    # The default index has only torch's CUDA build, which works too but is gigabytes larger.
    has_own_sources = any(environment.get(name) for name in _OWN_SOURCES)
    run(*install, within_pins, *([] if has_own_sources else [f"--torch-backend={spec.torch_build}"]), spec.torch)
    if spec.extra:
        run(*install, within_pins, "--", spec.torch, *spec.extra)
    run(*install, "--no-deps", f"--requirements={pins.name}")
    run(python, "-c", f"import {', '.join(spec.imports)}")


def _interpreter(versions: Sequence[str]) -> str:
    """This Python if it will do. Given a version instead, uv finds or downloads one."""
    return sys.executable if "{}.{}".format(*sys.version_info) in versions else versions[-1]
