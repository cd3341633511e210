"""`reprise doctor`: health checks of the services, and of this machine or of a recipe's existing cluster."""

import secrets
import shutil
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.formats.doctor import Check, CheckedDevice, CheckState, Report
from reprise.artifacts.formats.jobs import Attempt
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.code import store_code
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.accelerators import accelerator_names, find_accelerator, host_accelerator
from reprise.engines.accelerators.vendor_tools import ToolError, VisibilityError
from reprise.engines.doctor.client import doctor_job, model_on_disk, run_doctor, with_engine_checks
from reprise.engines.doctor.machine import check_device, check_host, describe_device
from reprise.engines.pools.backends import POOLS, open_pool, provide_environment, require_buildable, require_pool
from reprise.engines.pools.base import DeviceRequest, Logger, RayPool
from reprise.engines.pools.launch import JobVariables
from reprise.engines.pools.local import LocalPool
from reprise.flows.cli.outcome import Outcome
from reprise.flows.cli.service_checks import check_configured_services
from reprise.flows.recipe_files import read_recipe

_SECTIONS_WITHOUT_RECIPE = ("pool", "image", "storage")
_SHOWN_IN_FULL: tuple[CheckState, ...] = ("skipped", "warning", "failed")


def doctor(arguments: Namespace) -> Outcome:
    name, overrides, workspace = arguments.recipe, list(arguments.overrides), Workspace.from_environment()
    for key in () if name else _keys_of(overrides):
        if key.partition(".")[0] not in _SECTIONS_WITHOUT_RECIPE:
            raise InputError(f"`{key}` has no effect without a recipe. Name one: reprise doctor RECIPE {key}=...")
    recipe = read_recipe(name, overrides, Path.cwd()) if name else recipe_for_this_machine(overrides)
    recipe = recipe.resolved()  # a phase can choose the engines
    if arguments.services:
        none = Check(name="services", state="skipped", detail="no variable and no key of the recipe names one")
        checked = check_configured_services(recipe, workspace, has_recipe=bool(name))
        return outcome_of(Report(accelerator=recipe.pool.accelerator, checks=checked or [none]))
    checks = _Doctor(recipe, workspace, has_recipe=bool(name))
    if POOLS[recipe.pool.kind].is_managed and not recipe.pool.is_local:
        return checks.with_services(checks.without_a_cluster())
    require_pool(recipe)
    require_buildable(recipe)
    return checks.this_machine() if recipe.pool.is_local else checks.with_services(checks.existing_cluster())


def _keys_of(overrides: list[str]) -> list[str]:
    return [each.partition("=")[0].strip() for each in overrides]


def recipe_for_this_machine(overrides: list[str]) -> Recipe:
    """The smallest shipped recipe, on the accelerator and the model of device that are here."""
    recipe, keys = read_recipe("demo", overrides, Path.cwd()), _keys_of(overrides)
    if not recipe.pool.is_local:
        return recipe
    host = host_accelerator().name
    is_chosen = "pool.accelerator" in keys or recipe.pool.accelerator != host
    for name in [recipe.pool.accelerator] if is_chosen else [each for each in accelerator_names() if each != host]:
        try:
            model = find_accelerator(name).detect()[0].model
        except (ToolError, VisibilityError):
            model = None  # the devices are here, and the checks will say what is wrong
        except (InputError, IndexError):
            continue
        found = [f"pool.accelerator={name}", f"pool.device={recipe.pool.device or model or 'null'}"]
        return override_recipe(recipe, found, Path.cwd())
    return recipe


class _Doctor:
    """The checks that are possible outside a run. The full ones are a Ray job, which needs an engine environment."""

    def __init__(self, recipe: Recipe, workspace: Workspace, has_recipe: bool) -> None:
        self._recipe, self._workspace, self._has_recipe = recipe, workspace, has_recipe
        self._request = DeviceRequest.of(recipe)
        self._accelerator = self._request.accelerator
        self._accelerator.model(recipe.pool.device)
        self._run = Run(workspace.logs / f"doctor-{secrets.token_hex(4)}", RunRecord(recipe=recipe))

    def with_services(self, report: Report) -> Outcome:
        services = check_configured_services(self._recipe, self._workspace, self._has_recipe)
        return outcome_of(report.model_copy(update={"checks": [*report.checks, *services]}))

    def without_a_cluster(self) -> Report:
        advice = (
            f"a `{self._recipe.pool.kind}` pool exists only during a run, whose pool stage checks it. "
            "To check this machine, run `reprise doctor` without the recipe."
        )
        return self._report([], [*check_host(self._workspace.root, host_accelerator()), *_skipped(advice)])

    def existing_cluster(self) -> Report:
        return self._run_job(open_pool(self._run, self._workspace.root, self._environment(), Logger(print, print)))

    def this_machine(self) -> Outcome:
        accelerator, pool = self._accelerator, self._recipe.pool
        host = check_host(self._workspace.root, accelerator)
        try:
            found = accelerator.detect()
        except ToolError as error:
            return self.with_services(
                self._report([], [Check(name="device", state="failed", detail=str(error)), *host])
            )
        devices = [describe_device(device) for device in found]
        checks = {device.id: check_device(device, accelerator, pool.device) for device in found}
        quick_checks = [*(check for each in checks.values() for check in each), *host]

        per_node = self._request.per_node if self._has_recipe else max(1, len(found) // pool.nodes)
        if not accelerator.visible_devices_variable and pool.nodes == 1:
            per_node = max(2, per_node)  # ranks can share the host, and one alone would exchange nothing
        try:
            count = accelerator.local_devices(per_node * pool.nodes)
        except InputError as error:
            refusal = Check(name="device count", state="failed", detail=str(error))
            return replace(
                self.with_services(self._report(devices, [*quick_checks, refusal])), exit_code=error.exit_code
            )
        try:
            python = self._environment().python
        except InputError as error:
            return self.with_services(self._report(devices, [*quick_checks, *_skipped(str(error))]))

        folder, variables = self._run.cluster_folder, JobVariables.of(pool)
        report = self._run_job(LocalPool(folder, python, accelerator, count, pool.nodes, pool.device_type, variables))
        leased = {device.id for device in report.devices}
        others = [check for device, each in checks.items() if device not in leased for check in each]
        return self.with_services(report.model_copy(update={"devices": devices, "checks": [*others, *report.checks]}))

    def _environment(self) -> Environment:
        """Raises InputError if it has not been built yet."""

        def refuse_to_build(_: str) -> NoReturn:
            raise InputError(
                f"{self._workspace.root} has no engine environment for these settings yet. "
                "The first `reprise run` builds it, or `image.python` names one."
            )

        if python := self._recipe.image.python:
            # Taken on trust: the image stage would spend a minute on importing its engines.
            return Environment(digest="", python=Path(python), built=False)
        log = self._run.folder / "build.log"
        return provide_environment(self._recipe, self._workspace.images, log, refuse_to_build)

    def _run_job(self, pool: RayPool) -> Report:
        """The logs are kept if a check fails."""
        recipe, attempt, code = self._recipe, Attempt(self._run.folder), store_code(self._workspace)
        model = model_on_disk(recipe.model.path) if self._has_recipe else None
        job = with_engine_checks(doctor_job(recipe, pool.devices, model, attempt, self._workspace.root), recipe)
        print(f"checking {pool.devices} device(s) through Ray")
        try:
            with pool.running() as api:
                report = run_doctor(job, attempt, api, self._run.id, partial(pool.submit_attempt, code))
        except EngineError as error:
            report = self._report([], [Check(name="pool", state="failed", detail=str(error))])
        if report.findings("failed"):
            print(f"the logs are in {attempt.folder}")
        else:
            shutil.rmtree(attempt.folder, ignore_errors=True)
        if self._has_recipe and model is None:
            absent = Check(name="model", state="skipped", detail=f"{recipe.model.path} has not been downloaded yet")
            report = report.model_copy(update={"checks": [*report.checks, absent]})
        return report

    def _report(self, devices: list[CheckedDevice], checks: list[Check]) -> Report:
        return Report(accelerator=self._accelerator.name, devices=devices, checks=checks)


def _skipped(reason: str) -> list[Check]:
    return [
        Check(name=name, state="skipped", detail=reason)
        for name in ("versions", "collectives", "generator", "attention")
    ]


def outcome_of(report: Report) -> Outcome:
    lines = [f"Accelerator: {report.accelerator}", *map(_device_line, report.devices), ""]
    not_listed = {check.name for check in report.checks if check.state == "failed"} | {"device"}
    for name, detail in dict.fromkeys((c.name, c.detail) for c in report.checks if c.state == "passed"):
        speed = f", at {report.bandwidth[name]} GB/s" if name in report.bandwidth else ""
        lines += [f"passed   {name}: {detail}{speed}"] * (name not in not_listed)
    lines += [f"{state:<8} {finding}" for state in _SHOWN_IN_FULL for finding in report.findings(state)]

    data, failures = report.model_dump(mode="json", exclude={"replies"}), report.findings("failed")
    if not failures:
        return Outcome({"state": "completed", **data}, "\n".join(lines))
    problem = f"{len(failures)} check(s) failed. The first is {failures[0]}"
    return Outcome({"state": "failed", "error": problem, **data}, "\n".join(lines), problem, exit_code=1)


def _device_line(device: CheckedDevice) -> str:
    memory = "memory unknown" if device.memory_gib is None else f"{device.memory_gib:.1f} GiB"
    parts = [
        device.name + (f" ({device.model})" if device.model else ""),
        memory + ("" if device.free_gib is None else f" with {device.free_gib:.1f} free"),
        "healthy" if device.healthy else "not healthy",
        *([f"rank {device.rank} on node {device.node}"] if device.node else []),
    ]
    return f"  {device.id}: {', '.join(parts)}"
