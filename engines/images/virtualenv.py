"""The engine environment on this machine: a virtual environment built from a spec, or the user's `image.python`."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from shlex import join, quote

from uv import find_uv_bin

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.locks import is_locked, locked
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.sections.image import Image
from reprise.engines.images.build_log import BUILD_SECONDS, build_error, scrubbed
from reprise.engines.images.scripts import (
    Script,
    activation,
    build_settings,
    import_check,
    install_scripts,
    user_scripts,
)
from reprise.engines.images.sources import require_wheels, uv_environment
from reprise.engines.images.spec import EnvironmentSpec, write_patches
from reprise.engines.system.processes import last_error, last_line, run_to_end

_FINISHED = "reprise-requirements.txt"
_NO_SETTINGS = Image()
_IMPORT_SECONDS = 600
_LIST_RELEASES = """
import importlib.metadata, hashlib
releases = sorted(f"{each.name}=={each.version}" for each in importlib.metadata.distributions())
print(*releases, hashlib.sha256(str(releases).encode()).hexdigest(), sep="\\n")
"""


def ensure_environment(
    spec: EnvironmentSpec, images: Path, log: Path, log_info: Callable[[str], None], image: Image = _NO_SETTINGS
) -> Environment:
    """Builds the spec under `images`, unless it is there already. `image` gives the indexes and mirrors."""
    folder = images / spec.digest
    python = folder / "bin" / ("vendor-python" if spec.scripts else "python")
    for script in spec.scripts:
        if not Path(script).is_file():
            raise InputError(
                f"The engines need the vendor's toolkit, and {script} is not there. Install the toolkit, or run "
                f"Reprise in an image built on {spec.container.base} and set `image.python`."
            )
    lock_file = images / f"{spec.digest}.lock"
    if is_locked(lock_file):
        log_info("waiting for another run's build of the engine environment")
    with locked(lock_file) as lock:
        must_build = not ((folder / _FINISHED).exists() and python.exists() and (folder / "bin" / "python").exists())
        if must_build:
            require_wheels(spec, "virtualenv")
            log_info("installing the engines, which takes a few minutes. Later runs reuse them")
            # A virtual environment cannot be moved, so it is built in place and marked last.
            shutil.rmtree(folder, ignore_errors=True)
            with scrubbed(log):
                _build(spec, image, folder, log, lock)
            if spec.scripts:
                _write_launcher(spec, python)
            write_text(folder / _FINISHED, "\n".join([*spec.pins, *spec.extra]) + "\n")
    return Environment(digest=spec.digest, python=python, built=must_build)


def check_interpreter(python: Path, spec: EnvironmentSpec, log: Path) -> Environment:
    """Checks that `image.python` can import the engines. The digest is of its packages, so an upgrade changes it."""
    # Without PYTHONPATH, as the pool starts it.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for program in (f"import {', '.join(spec.imports)}", _LIST_RELEASES):
        if run_to_end([str(python), "-c", program], log, environment, _IMPORT_SECONDS):
            raise InputError(
                f"`image.python` is {python}, which cannot import the engines: {last_error(log)}. Name another, "
                "or remove the key to have an environment built.",
                log,
            )
    return Environment(digest=digest_of([str(python), last_line(log)])[:16], python=python, built=False)


def _build(spec: EnvironmentSpec, image: Image, folder: Path, log: Path, lock: int) -> None:
    uv = find_uv_bin()
    # The user's own packages must not stand in for missing ones.
    environment = {name: value for name, value in uv_environment(os.environ).items() if name != "PYTHONPATH"}
    before = [
        'export PATH="$1/bin:$PATH:${2%/*}"',
        'uv_program=$2; uv() { "$uv_program" "$@"; }',
        *activation(spec),
        *build_settings(spec, image),
        f"export UV_COMPILE_BYTECODE={quote(environment.get('UV_COMPILE_BYTECODE', '1'))}",  # the user's setting wins
        'export UV_PYTHON="$1/bin/python"',
        "set -eo pipefail",
    ]

    def run(script: Script, start: str) -> None:
        command = ["bash", "-c", "\n".join([*before, start, *script.commands]), "bash", str(folder), uv]
        # The child inherits the lock, so that nobody builds in the folder while a killed flow's uv still writes to it.
        if run_to_end(command, log, environment, BUILD_SECONDS, inherit=[lock]):
            raise build_error(f"The engine environment could not be built, at {script.title}", log)

    create = join(["uv", "venv", "--no-project", "--python", _interpreter(spec.pythons), str(folder)])
    run(Script("its creation", [create]), start="")
    write_patches(spec.patches, folder)
    for script in [*install_scripts(spec, image, "virtualenv", platform.machine()), *user_scripts(spec)]:
        run(script, start='cd "$1"')
    run(import_check(spec), start='cd "$1"')


def _write_launcher(spec: EnvironmentSpec, launcher: Path) -> None:
    """A `python` that sources the vendor's scripts first. It uses relative paths, as the pool starts it by a link."""
    lines = ["#!/bin/bash", 'export PATH="${0%/*}:$PATH"', *activation(spec), 'exec "${0%/*}/python" "$@"']
    write_text(launcher, "\n".join(lines) + "\n")
    launcher.chmod(0o755)


def _interpreter(versions: Sequence[str]) -> str:
    """This Python if it will do. Given a version instead, uv finds or downloads one."""
    return sys.executable if "{}.{}".format(*sys.version_info) in versions else versions[-1]
