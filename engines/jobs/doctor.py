"""The doctor's job: an examiner on each leased device. Whatever goes wrong is reported with its node and rank."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from reprise.artifacts.formats.doctor import Check, DoctorJob, ExaminedDevice, Report
from reprise.artifacts.formats.jobs import Attempt
from reprise.engines.accelerators import find_accelerator
from reprise.engines.doctor.machine import compare_nodes
from reprise.engines.doctor.rank import DeviceChecker
from reprise.engines.jobs.actors import Place, own_place, reserved
from reprise.engines.jobs.entry import run_job

# The peers of a rank that hangs give up first, which leaves it the only one that has not answered.
_GRACE_SECONDS = 5
_QUOTED_CHARACTERS = 400


class _PlacedChecker(DeviceChecker):
    def place(self) -> Place:
        return own_place(self._job.pool.accelerator)


@dataclass
class _Rank:
    actor: Any
    node: str
    number: int | None = None
    device: str = ""


class _StepError(Exception):
    """The ranks cannot go on together. The checks say why."""


class _Examination:
    def __init__(self, job: DoctorJob) -> None:
        self._job = job
        self._checks: list[Check] = []
        self._devices: list[ExaminedDevice] = []
        self._bandwidth: dict[str, float] = {}
        self._replies: dict[str, Path] = {}

    async def run(self, options: Sequence[dict[str, Any]]) -> Report:
        with suppress(_StepError):
            ranks, host = await self._start(options)
            await self._check_nodes(ranks)
            await self._check_devices(ranks)
            await self._check_collectives(ranks, host)
        return Report(
            accelerator=self._job.pool.accelerator,
            devices=self._devices,
            checks=self._checks,
            bandwidth=self._bandwidth,
            replies=self._replies,
        )

    async def _start(self, options: Sequence[dict[str, Any]]) -> tuple[list[_Rank], str]:
        """The ranks in order, and the address of the first."""
        environment = {"env_vars": find_accelerator(self._job.pool.accelerator).environment(len(options))}
        examiner = ray.remote(_PlacedChecker)
        ranks = [
            _Rank(examiner.options(**own, runtime_env=environment).remote(self._job), node)
            for own, node in zip(options, _nodes_of(options), strict=True)
        ]
        advice = " Check that the node sees the workspace, which holds the job's code."
        places = await self._results("start", ranks, [rank.actor.place.remote() for rank in ranks], advice)
        placed = sorted(zip(places, ranks, strict=True), key=lambda pair: pair[0])
        for number, (place, rank) in enumerate(placed):
            rank.number, rank.device = number, place.devices[0]
        return [rank for _, rank in placed], placed[0][0].host

    async def _check_nodes(self, ranks: list[_Rank]) -> None:
        firsts = [
            rank for rank, before in zip(ranks, [None, *ranks], strict=False) if not before or before.node != rank.node
        ]
        replies = {rank.node: self._job.shared / f"from-rank-{rank.number}" for rank in firsts}
        results = await self._results("node", firsts, [r.actor.check_node.remote(replies[r.node]) for r in firsts])
        for rank, (checks, _) in zip(firsts, results, strict=True):
            self._checks += [check.at(rank.node, rank.number) for check in checks]
            if any((check.name, check.state) == ("workspace", "passed") for check in checks):
                self._replies[rank.node] = replies[rank.node]
        self._checks += compare_nodes({rank.node: found for rank, (_, found) in zip(firsts, results, strict=True)})

    async def _check_devices(self, ranks: list[_Rank]) -> None:
        results = await self._results("device", ranks, [rank.actor.check_device.remote(rank.device) for rank in ranks])
        for rank, (checks, device) in zip(ranks, results, strict=True):
            self._checks += [check.at(rank.node, rank.number) for check in checks]
            if device:
                self._devices.append(device.model_copy(update={"node": rank.node, "rank": rank.number}))
        if any((check.name, check.state) == ("device", "failed") for check in self._checks):
            self._checks.append(Check(name="collectives", state="skipped", detail="they could hang on such a device"))
            raise _StepError

    async def _check_collectives(self, ranks: list[_Rank], host: str) -> None:
        steps, *_ = await self._results("device", ranks, [rank.actor.take_device.remote(rank.device) for rank in ranks])
        (rendezvous,) = await self._results("process group", ranks[:1], [ranks[0].actor.host_rendezvous.remote(host)])
        joins = [rank.actor.join.remote(rendezvous, rank.number) for rank in ranks]
        await self._results("process group", ranks, joins, " Check `pool.network_interface` and the firewall.")
        for name in steps:
            results = await self._results(name, ranks, [rank.actor.check_collective.remote(name) for rank in ranks])
            for rank, (check, _) in zip(ranks, results, strict=True):
                self._checks.append(check.at(rank.node, rank.number))
            if speeds := [speed for _, speed in results if speed]:
                self._bandwidth[name] = float(f"{min(speeds):.3g}")

    async def _results(self, step: str, ranks: Sequence[_Rank], calls: Sequence[Any], advice: str = "") -> list[Any]:
        """Unlike `results_of`, it hears every rank out, since the first to fail is seldom the one at fault."""
        waits, seconds = [asyncio.ensure_future(call) for call in calls], self._job.pool.timeout_seconds
        await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        await asyncio.wait(waits, timeout=_GRACE_SECONDS)
        errors = [wait.exception() if wait.done() else None for wait in waits]
        silence = "it gave no answer" + (
            ", even after another rank had failed." if any(errors) else f" in {seconds} s."
        )
        failures = [
            Check(name=step, state="failed", detail=(_describe(error) if error else silence) + advice).at(
                rank.node, rank.number
            )
            for rank, wait, error in zip(ranks, waits, errors, strict=True)
            if error or not wait.done()
        ]
        if failures:
            self._checks += failures
            raise _StepError
        return [wait.result() for wait in waits]


def _nodes_of(options: Sequence[dict[str, Any]]) -> list[str]:
    """From Ray's own records, so that even an actor that cannot start has its node named."""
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
        return await _Examination(job).run(options)


if __name__ == "__main__":
    run_job(DoctorJob, doctor)  # type: ignore[type-var]
