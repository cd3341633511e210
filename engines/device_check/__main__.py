"""Runs all cases, in the engine environment. It leaves report.json and the logs in FOLDER, and exits with 1 on a fault.

Usage: python -m reprise.engines.device_check FOLDER OVERRIDE...
"""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path

from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.formats.doctor import REPORT, Check, Report
from reprise.engines.accelerators import find_accelerator
from reprise.engines.device_check.cases import CASES, DENSE, PACKAGES, settings_of
from reprise.engines.doctor import machine
from reprise.engines.system.processes import last_error, run_to_end, unless_fixed

_SECONDS = 900


def _run(
    name: str, module: str, arguments: Sequence[str], folder: Path, variables: Mapping[str, str]
) -> Iterator[Check]:
    log, command = folder / f"{name}.log", [sys.executable, "-m", f"{__package__}.{module}", str(folder), *arguments]
    try:
        code = run_to_end(command, log, {**os.environ, **unless_fixed(variables), "HF_HUB_OFFLINE": "1"}, _SECONDS)
        problem = f"its process ended with {code}. {last_error(log)}" if code else None
    except EngineError as error:
        problem = str(error)
    if (file := folder / f"{name}.json").exists():
        yield from Report.read(file).checks
    if problem:
        yield Check(name=f"the rest ({name})", state="failed", detail=problem)


def main(folder: Path, overrides: Sequence[str]) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    recipe, _ = settings_of(DENSE, folder, overrides)
    accelerator = find_accelerator(recipe.pool.accelerator)
    device = max(accelerator.detect(), key=lambda each: each.free_gib or 0)
    checks = [*machine.check_device(device, accelerator, recipe.pool.device), *machine.check_host(folder, accelerator)]
    write_text(folder / PACKAGES, " ".join(sorted({f"{each.name}=={each.version}" for each in distributions()})))
    variables = accelerator.pool_environment(recipe.pool.timeout_seconds) | {"GLOO_SOCKET_IFNAME": "lo"}
    if name := accelerator.visible_devices_variable:
        os.environ[name] = device.id
    checks += (problems := list(_run("transformers", "reference", overrides, folder, variables)))
    for case in () if problems else CASES:
        own = accelerator.environment(1) | accelerator.trainer_environment(shares_tensors=case == DENSE)
        checks += _run(case, "case_process", [case, device.id, *overrides], folder, variables | own)
    for case in CASES:  # they take gigabytes
        shutil.rmtree(folder / case, ignore_errors=True)
    report = Report(accelerator=accelerator.name, devices=[machine.describe_device(device)], checks=checks)
    report.write(folder / REPORT)
    print(*(f"{each.state:<8} {each.name}: {each.detail}" for each in checks), sep="\n")
    return int(bool(report.findings("failed")))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
