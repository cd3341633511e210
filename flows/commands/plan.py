"""`plan`: placement, memory and disk, from a recipe and its model's config alone."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from reprise.artifacts.disk import amount
from reprise.artifacts.errors import InputError
from reprise.engines.generators.backends import GENERATORS
from reprise.engines.images.spec import spec_of
from reprise.engines.planning.census import UncountableError
from reprise.engines.planning.footprint import GIB, Footprint, Part
from reprise.engines.planning.job import Job, as_overrides
from reprise.engines.planning.plan import Plan
from reprise.engines.planning.proposal import propose
from reprise.engines.planning.remedy import smallest_change
from reprise.engines.planning.rows import longest_row
from reprise.engines.planning.rules import require_lengths
from reprise.engines.planning.storage import checkpoints_at_once, disk_bytes, one_checkpoint
from reprise.engines.planning.verdict import CAVEAT, advice, reservations, verdict
from reprise.engines.rl.placement import Devices
from reprise.flows.commands.outcome import Outcome
from reprise.flows.recipe_files import read_recipe


def plan(arguments: Namespace) -> Outcome:
    recipe = read_recipe(arguments.recipe, arguments.overrides, Path.cwd())
    backend = recipe.rollout.backend
    GENERATORS[backend].require(spec_of(recipe).versions[backend], recipe)
    try:
        job = Job.of(recipe)
    except UncountableError as reason:
        if arguments.devices is not None:
            raise InputError(f"No layout can be proposed, since {reason}. Leave out `--devices`.") from None
        devices, note = Devices.of(recipe).in_use, f"There is no estimate, since {reason}. That stops no run."
        return Outcome(_without_a_plan(devices=devices, notes=[note]), f"The recipe uses {devices} devices. {note}")
    notes = [CAVEAT, *require_lengths(recipe, job.model.outline)]
    if arguments.devices is None:
        planned = Plan(job)
        change = smallest_change(job) if planned.fits is False else {}
        last = advice(job, change) if planned.fits is False else ""
    elif (change := propose(job, arguments.devices)) is None:
        problem = f"No layout of {arguments.devices} devices fits. Give more devices, or use a smaller model."
        known = {"parameters": job.model.parameters, "precision": job.precision, "devices": arguments.devices}
        return Outcome(_without_a_plan(**known, fits=False, notes=notes), "\n".join(notes), problem, 1)
    else:
        planned = Plan(job.changed(change))
        idle = arguments.devices - planned.devices.in_use
        last = f"For {arguments.devices} devices{f', of which {idle} stay idle' * bool(idle)}: "
        last += " ".join(as_overrides(change)) or "the recipe as it is"
    notes += reservations(planned)
    data = {**_as_data(planned), "overrides": as_overrides(change or {}), "notes": notes}
    text = "\n\n".join([*_sections(planned), "\n".join(filter(None, [*notes, verdict(planned), last]))])
    return Outcome(data, text, exit_code=int(planned.fits is False))


def _without_a_plan(**known: Any) -> dict[str, Any]:
    empty: dict[str, Any] = {"roles": {}, "placement": [], "loads": [], "disk_gib": {}, "overrides": []}
    return dict.fromkeys(("parameters", "devices", "fits", "precision")) | empty | known


def _as_data(plan: Plan) -> dict[str, Any]:
    job, per_node = plan.job, plan.devices.per_node
    return {
        "parameters": job.model.parameters,
        "devices": plan.devices.in_use,
        "fits": plan.fits,
        "precision": job.precision,
        "roles": {
            role: {
                "devices": sum(len(team.devices) for team in plan.teams if team.role == role),
                "memory_gib": _gib(footprint.peak),
                "parts_gib": {part: _gib(size) for part, size in footprint.parts.items()},
                "offloaded_gib": _gib(footprint.host),
            }
            for role, footprint in _fullest_devices(plan).items()
        },
        "placement": [
            {"role": team.role, "name": team.title, "node": device // per_node, "device": device % per_node}
            for team in plan.teams
            for device in team.devices
        ],
        "loads": [
            {"kind": load.kind, "memory_gib": _gib(load.needed), "limit_gib": load.room and _gib(load.room)}
            for load in plan.loads
        ],
        "disk_gib": {name: _gib(size) for name, size in disk_bytes(job).items()},
    }


def _sections(plan: Plan) -> list[str]:
    job, recipe, roles = plan.job, plan.job.recipe, _fullest_devices(plan)
    row, disk = longest_row(job, job.model.outline, recipe.train.parallel), disk_bytes(job)
    head = (
        f"{recipe.model.path}: {job.model.parameters:,} parameters, in {job.precision}\n"
        f"{plan.devices.in_use} x {recipe.pool.device or next(iter(job.accelerator.models))}, "
        f"{recipe.train.backend} and {recipe.rollout.backend}{', in turns' * recipe.placement.colocate}, "
        f"with up to {row.tokens:,} tokens in a pass"
    )
    seats = [[team.title, _places(team.devices, plan.devices.per_node)] for team in plan.teams]
    figures: dict[str, list[int]] = {part: [each.most(part) for each in roles.values()] for part in get_args(Part)}
    figures["peak"] = [each.peak for each in roles.values()]
    figures["offloaded"] = [each.host for each in roles.values()]
    memory = [[name, *(f"{n / GIB:.2f}" if n else "" for n in sizes)] for name, sizes in figures.items() if any(sizes)]
    stored = f"Disk: {checkpoints_at_once(job)} x {amount(one_checkpoint(job))} for checkpoints, "
    stored += f"{amount(disk['export'])} for the export" + f", {amount(disk['sync'])} for syncs" * bool(disk["sync"])
    loads = [str(load)[0].upper() + str(load)[1:] for load in plan.loads]
    return [head, _table(seats, "<"), _table([["GiB a device", *roles], *memory], ">"), "\n".join([*loads, stored])]


def _fullest_devices(plan: Plan) -> dict[str, Footprint]:
    by_role = groupby(plan.teams, key=lambda team: team.role)
    return {role: max((team.footprint for team in teams), key=lambda each: each.peak) for role, teams in by_role}


def _places(devices: Sequence[int], per_node: int) -> str:
    """As `node 0: devices 0-3`, with a run of neighbours for each."""
    runs = groupby(enumerate(sorted(devices)), key=lambda pair: (pair[1] // per_node, pair[1] - pair[0]))
    spans = [(node, [device % per_node for _, device in run]) for (node, _), run in runs]
    return ", ".join(f"node {node}: " + (f"devices {n[0]}-{n[-1]}" if n[1:] else f"device {n[0]}") for node, n in spans)


def _table(rows: list[list[str]], align: str) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    cells = ([name.ljust(first), *map(format, rest, (f"{align}{width}" for width in widths))] for name, *rest in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def _gib(size: int) -> float:
    return round(size / GIB, 6)
