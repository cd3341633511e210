"""`reprise device-check`: builds the engine environment, runs the check in it, and writes its report."""

import os
import platform
import shutil
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.formats.doctor import REPORT, Report
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.store.code import code_version, store_code
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import find_accelerator
from reprise.engines.device_check.cases import PACKAGES
from reprise.engines.images.spec import spec_of
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.pools.backends import provide_environment, require_buildable
from reprise.engines.pools.local import variables_without_ray
from reprise.engines.system.processes import last_error, run_to_end
from reprise.flows.cli.doctor import outcome_of, recipe_for_this_machine
from reprise.flows.cli.outcome import Outcome

_OF_THE_ENGINES = ("train.backend", "rollout.backend", "model.precision", "train.raw.", "rollout.raw.")
_SECONDS = 3600
_LINES_OF_A_LOG = 60


def device_check(arguments: Namespace) -> Outcome:
    workspace, overrides = Workspace.from_environment(), list(arguments.overrides)
    recipe = _recipe(overrides)
    if not (file := Path(arguments.report)).parent.is_dir() or file.is_dir():
        raise InputError(f"The report cannot be written to {file}. Name a file in a folder that exists.")
    workspace.logs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="device-check-", dir=workspace.logs)).resolve()
    python = provide_environment(recipe, workspace.images, folder / "build.log", print).python

    pool, code = recipe.pool, store_code(workspace).resolve()
    settings = [f"pool.accelerator={pool.accelerator}", f"pool.device={pool.device or 'null'}"]
    settings += [f"train.backend={recipe.train.backend}", f"rollout.backend={recipe.rollout.backend}"]
    settings = list(dict.fromkeys([*settings, *(each for each in overrides if each.startswith(_OF_THE_ENGINES))]))
    print(f"checking one `{pool.accelerator}` device, which takes a few minutes")
    start, log = time.monotonic(), folder / "check.out"
    command = [str(python), "-m", "reprise.engines.device_check", str(folder), *settings]
    run_to_end(command, log, variables_without_ray(pool, os.path.relpath(code, folder)), _SECONDS)
    if not (folder / REPORT).exists():
        raise EngineError(f"The check ended without a report: {last_error(log)}", log)

    outcome = outcome_of(Report.read(folder / REPORT))
    heading = f"Reprise {code_version(code)} on {platform.platform()}, in {time.monotonic() - start:.0f} s"
    logs = [_end_of(each) for each in sorted(folder.glob("*.log"))] if outcome.exit_code else []
    parts = [f"{heading}\n{' '.join(settings)}", outcome.text, *logs, _end_of(folder / PACKAGES)]
    write_text(file, without_secrets("\n\n".join(parts)) + "\n")
    if outcome.exit_code:
        print(f"the logs are in {folder}")
    else:
        shutil.rmtree(folder, ignore_errors=True)
    text = f"{outcome.text}\n\nThe report is in {file}."
    return replace(outcome, data={**outcome.data, "report": str(file)}, text=text)


def _recipe(overrides: list[str]) -> Recipe:
    """For this machine, whichever pool the site has."""
    for each in overrides:
        if not each.startswith(("pool.", "image.", *_OF_THE_ENGINES)):
            keys = ", ".join(f"`{key.rstrip('.')}`" for key in ("pool", "image", *_OF_THE_ENGINES))
            raise InputError(f"`{each.partition('=')[0]}` has no effect on the check, which takes only {keys}.")
    recipe = recipe_for_this_machine(["pool.kind=local", *overrides])
    if not recipe.pool.is_local:
        raise InputError("The check covers only this machine. Remove `pool.kind`, and run it on a node.")
    find_accelerator(recipe.pool.accelerator).local_devices(1)
    require_buildable(recipe)
    GENERATORS[recipe.rollout.backend].require(spec_of(recipe).versions[recipe.rollout.backend], recipe)
    return recipe


def _end_of(log: Path) -> str:
    return "\n".join([f"--- {log.name}", *log.read_text("utf-8", "replace").splitlines()[-_LINES_OF_A_LOG:]])
