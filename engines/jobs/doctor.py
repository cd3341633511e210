"""The doctor's Ray job: an actor on each device runs the health checks. A failure is reported with node and rank."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import ray

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.doctor import Check, CheckedDevice, DoctorJob, Report
from reprise.artifacts.formats.jobs import Attempt
from reprise.engines.accelerators import find_accelerator
from reprise.engines.doctor import machine, storage
from reprise.engines.doctor.generator import check_generator
from reprise.engines.jobs.actors import Actor, Place, own_place, reserved
from reprise.engines.jobs.entry import run_job
from reprise.engines.system.transfer import Rendezvous

# The peers of a rank that hangs give up first, which leaves it the only one that has not replied.
_GRACE_SECONDS = 5
_QUOTED_CHARACTERS = 400

T = TypeVar("T")


class _Worker:
    """The actor on one device. Its methods are the job's steps, in order."""

    def __init__(self, job: DoctorJob) -> None:
        self._job = job
        self._accelerator = find_accelerator(job.pool.accelerator)
        self._timeout = timedelta(seconds=job.pool.timeout_seconds)

    def place(self) -> Place:
        return own_place(self._job.pool.accelerator)

    def check_node(self, reply: Path) -> tuple[list[Check], dict[str, str | None]]:
        job, installed = self._job, machine.installed_versions(self._job.known_good)
        checks = [
            *machine.check_versions(installed, job.known_good),
            *machine.check_host(job.workspace or job.shared.parent, self._accelerator),
            storage.echo_token(job.shared, job.token, reply),
        ]
        return [*checks, *([storage.check_model(job.model)] if job.model else [])], installed

    def check_device(self, leased: str) -> tuple[list[Check], CheckedDevice | None]:
        """Runs before the device is taken, so that its free memory is what the run will find."""
        try:
            devices = {device.id: device for device in self._accelerator.detect()}
        except InputError as error:
            return [Check(name="device", state="failed", detail=str(error))], None
        if leased not in devices:
            detail = f"Ray offers device {leased}, but the node has {', '.join(devices)}. Give Ray the right count."
            return [Check(name="device", state="failed", detail=detail)], None
        device = devices[leased]
        return machine.check_device(device, self._accelerator, self._job.pool.device), machine.describe_device(device)

    def take_device(self, leased: str) -> list[str]:
        """Returns the names of the collective steps."""
        from reprise.engines.doctor.collectives import steps

        self._accelerator.take_device(leased)
        return steps(self._accelerator)

    def host_rendezvous(self, host: str) -> Rendezvous:
        from reprise.engines.system.process_groups import host_store

        self._store, rendezvous = host_store(
            host, self._job.devices, self._accelerator.collective_backend, self._timeout
        )
        return rendezvous

    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        from reprise.engines.system.process_groups import join_world

        join_world(None if rank else self._store, rendezvous, rank, self._timeout)

    def check_collective(self, name: str) -> tuple[Check, float | None]:
        from reprise.engines.doctor.collectives import check_step

        return check_step(name, self._accelerator)

    def check_attention(self) -> Check:
        from reprise.engines.doctor.attention import check_attention

        precision = self._job.precision
        assert precision
        return check_attention(
            self._accelerator, self._accelerator.fastest_precision() if precision == "auto" else precision
        )

    def check_generator(self, log: Path) -> Check:
        assert self._job.generator
        return check_generator(self._job.generator, self._accelerator, log, self._job.pool.timeout_seconds)


@dataclass
class _Rank:
    actor: Actor[_Worker]
    node: str
    number: int | None = None
    device: str = ""


class _StepError(Exception):
    """The ranks cannot go on together. The checks say why."""


class _Driver:
    """Takes all workers through the steps together, and collects their checks."""

    def __init__(self, job: DoctorJob) -> None:
        self._job = job
        self._checks: list[Check] = []
        self._devices: list[CheckedDevice] = []
        self._bandwidth: dict[str, float] = {}
        self._replies: dict[str, Path] = {}

    async def run(self, options: Sequence[dict[str, Any]]) -> Report:
        with suppress(_StepError):
            ranks, host = await self._start(options)
            await self._check_nodes(ranks)
            await self._check_devices(ranks)
            await self._check_collectives(ranks, host)
            await self._check_engines(ranks)
        return Report(
            accelerator=self._job.pool.accelerator,
            devices=self._devices,
            checks=self._checks,
            bandwidth=self._bandwidth,
            replies=self._replies,
        )

    async def _start(self, options: Sequence[dict[str, Any]]) -> tuple[list[_Rank], str]:
        """The ranks in order, and the address of the first."""
        accelerator = find_accelerator(self._job.pool.accelerator)
        variables = accelerator.environment(len(options)) | accelerator.trainer_environment(shares_tensors=False)
        environment = {"env_vars": variables}
        ranks = [
            _Rank(Actor(_Worker, {**own, "runtime_env": environment}, self._job), node)
            for own, node in zip(options, _nodes_of(options), strict=True)
        ]
        advice = " Check that the node sees the workspace, which holds the job's code."
        places = await self._results("start", ranks, [rank.actor.call(_Worker.place) for rank in ranks], advice)
        placed = sorted(zip(places, ranks, strict=True), key=lambda pair: pair[0])
        for number, (place, rank) in enumerate(placed):
            rank.number, rank.device = number, place.devices[0]
        return [rank for _, rank in placed], placed[0][0].host

    async def _check_nodes(self, ranks: list[_Rank]) -> None:
        one_per_node = _first_of_each_node(ranks)
        replies = {rank.node: self._job.shared / f"from-rank-{rank.number}" for rank in one_per_node}
        calls = [rank.actor.call(_Worker.check_node, replies[rank.node]) for rank in one_per_node]
        results = await self._results("node", one_per_node, calls)
        for rank, (checks, _) in zip(one_per_node, results, strict=True):
            self._checks += [check.at(rank.node, rank.number) for check in checks]
            if any((check.name, check.state) == ("workspace", "passed") for check in checks):
                self._replies[rank.node] = replies[rank.node]
        versions = {rank.node: found for rank, (_, found) in zip(one_per_node, results, strict=True)}
        self._checks += machine.compare_nodes(versions)

    async def _check_devices(self, ranks: list[_Rank]) -> None:
        results = await self._results(
            "device", ranks, [rank.actor.call(_Worker.check_device, rank.device) for rank in ranks]
        )
        for rank, (checks, device) in zip(ranks, results, strict=True):
            self._checks += [check.at(rank.node, rank.number) for check in checks]
            if device:
                self._devices.append(device.model_copy(update={"node": rank.node, "rank": rank.number}))
        if any((check.name, check.state) == ("device", "failed") for check in self._checks):
            self._checks.append(Check(name="collectives", state="skipped", detail="they could hang on such a device"))
            raise _StepError

    async def _check_collectives(self, ranks: list[_Rank], host: str) -> None:
        steps, *_ = await self._results(
            "device", ranks, [rank.actor.call(_Worker.take_device, rank.device) for rank in ranks]
        )
        (rendezvous,) = await self._results(
            "process group", ranks[:1], [ranks[0].actor.call(_Worker.host_rendezvous, host)]
        )
        joins = [rank.actor.call(_Worker.join, rendezvous, number) for number, rank in enumerate(ranks)]
        await self._results("process group", ranks, joins, " Check `pool.network_interface` and the firewall.")
        for name in steps:
            results = await self._results(
                name, ranks, [rank.actor.call(_Worker.check_collective, name) for rank in ranks]
            )
            for rank, (check, _) in zip(ranks, results, strict=True):
                self._checks.append(check.at(rank.node, rank.number))
            if speeds := [speed for _, speed in results if speed]:
                self._bandwidth[name] = float(f"{min(speeds):.3g}")

    async def _check_engines(self, ranks: list[_Rank]) -> None:
        if self._job.generator:
            firsts = _first_of_each_node(ranks)
            logs = [self._job.shared.with_name(f"generator-{rank.number}.log") for rank in firsts]
            calls = [rank.actor.call(_Worker.check_generator, log) for rank, log in zip(firsts, logs, strict=True)]
            await self._collect("generator", firsts, calls)
        if self._job.precision:
            await self._collect("attention", ranks, [rank.actor.call(_Worker.check_attention) for rank in ranks])

    async def _collect(self, step: str, ranks: Sequence[_Rank], calls: Sequence[Awaitable[Check]]) -> None:
        for rank, check in zip(ranks, await self._results(step, ranks, calls), strict=True):
            self._checks.append(check.at(rank.node, rank.number))

    async def _results(
        self, step: str, ranks: Sequence[_Rank], calls: Sequence[Awaitable[T]], advice: str = ""
    ) -> list[T]:
        """Unlike `results_of`, it waits for every rank, since the first to fail is seldom the one at fault."""
        waits, seconds = [asyncio.ensure_future(call) for call in calls], self._job.pool.timeout_seconds
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        await asyncio.wait(waits, timeout=_GRACE_SECONDS)
        errors = [wait.exception() if wait.done() else None for wait in waits]
        when = ", even after another rank had failed" if any(errors) else f" in {seconds} s"
        for rank, wait, error in zip(ranks, waits, errors, strict=True):
            if error or not wait.done():
                problem = _describe(error) if error else f"it did not reply{when}."
                check = Check(name=step, state="failed", detail=problem + advice)
                self._checks.append(check.at(rank.node, rank.number))
        if any(errors) or not all(wait.done() for wait in waits):
            raise _StepError
        return [wait.result() for wait in waits]


def _first_of_each_node(ranks: Sequence[_Rank]) -> list[_Rank]:
    return [next(same_node) for _, same_node in groupby(ranks, key=lambda rank: rank.node)]


def _nodes_of(options: Sequence[dict[str, Any]]) -> list[str]:
    """Each actor's node, from Ray's placement table, so that even an actor that cannot start has its node named."""
    strategies = [own["scheduling_strategy"] for own in options]
    placed = ray.util.placement_group_table(strategies[0].placement_group)["bundles_to_node_id"]
    names = {
        node["NodeID"]: f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node['NodeID'][:8]})"
        for node in ray.nodes()
    }
    return [names[placed[strategy.placement_group_bundle_index]] for strategy in strategies]


def _describe(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"{type(error.cause).__name__}: {' '.join(str(error.cause).split())[:_QUOTED_CHARACTERS]}"
    return f"its process died. {' '.join(str(error).split())[-_QUOTED_CHARACTERS:]}"


async def doctor(job: DoctorJob, attempt: Attempt) -> Report:
    with reserved(job.pool, [1] * job.devices) as options:
        return await _Driver(job).run(options)


if __name__ == "__main__":
    run_job(DoctorJob, doctor)  # type: ignore[type-var]
