"""`reprise plan`: placement, memory and disk, from a recipe and its model's config alone."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.disk import amount
from reprise.engines.images.spec import spec_of
from reprise.engines.inference.backends import GENERATORS
from reprise.engines.models.param_count import UncountableError
from reprise.engines.planning.job import Change, Job, changes_for, in_phase, jobs_of, overrides_for
from reprise.engines.planning.plan import Plan, checkpoints_at_once, disk_bytes
from reprise.engines.planning.rules import require_lengths
from reprise.engines.planning.search import propose, smallest_change
from reprise.engines.planning.verdict import CAVEAT, advice, reservations, verdict
from reprise.engines.pools.placement import Devices
from reprise.engines.trainers.memory.activations import longest_row
from reprise.engines.trainers.memory.footprint import GIB, Footprint, Part
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import read_recipe


def plan(arguments: Namespace) -> Outcome:
    recipe, wanted = read_recipe(arguments.recipe, arguments.overrides, Path.cwd()), arguments.devices
    for name, phase in recipe.each_phase().items():
        with in_phase(name):
            GENERATORS[phase.rollout.backend].require(spec_of(phase).versions[phase.rollout.backend], phase)
    try:
        jobs = jobs_of(recipe)
    except UncountableError as reason:
        if wanted is not None:
            raise InputError(f"No layout can be proposed, since {reason}. Leave out `--devices`.") from None
        devices = max(Devices.of(each).in_use for each in recipe.each_phase().values())
        note = f"There is no estimate, since {reason}. The recipe can still run."
        return Outcome(_without_a_plan(devices=devices, notes=[note]), f"The recipe uses {devices} devices. {note}")
    notes = [CAVEAT, *_phase_lines(jobs, _notes_on_lengths)]
    if wanted is None:
        plans = _plans(jobs, {})
        changes = changes_for(jobs, lambda job: smallest_change(job) if Plan(job).fits is False else {})
        last = _phase_lines(jobs, lambda name, job: [advice(job, changes[name])] if plans[name].fits is False else [])
    else:
        changes = changes_for(jobs, partial(propose, devices=wanted))
        problem = f"No layout of {wanted} devices fits. Give more devices, or use a smaller model."
        if problems := _phase_lines(jobs, lambda name, _: [problem] * (changes[name] is None)):
            job = next(iter(jobs.values()))
            known = {"parameters": job.model.parameters, "precision": job.precision, "devices": wanted}
            return Outcome(_without_a_plan(**known, fits=False, notes=notes), "\n".join(notes), "\n".join(problems), 1)
        plans = _plans(jobs, changes)
        idle = wanted - max(each.devices.in_use for each in plans.values())
        words = " ".join(overrides_for(jobs, changes)) or "the recipe as it is"
        last = [f"For {wanted} devices{f', of which {idle} stay idle' * bool(idle)}: {words}"]
    notes += _phase_lines(jobs, lambda name, _: reservations(plans[name]))
    verdicts = {each.fits for each in plans.values()}
    fits = False if False in verdicts else None if None in verdicts else True
    by_phase = [{"name": name, **_as_data(each)} for name, each in plans.items() if name]
    whole = {"fits": fits, "overrides": overrides_for(jobs, changes), "notes": notes, "phases": by_phase}
    ending = [*notes, *_phase_lines(jobs, lambda name, _: [verdict(plans[name])]), *last]
    text = "\n\n".join([*_all_sections(plans), "\n".join(ending)])
    return Outcome(_as_data([*plans.values()][-1]) | whole, text, exit_code=int(fits is False))


def _plans(jobs: Mapping[str, Job], changes: Mapping[str, Change | None]) -> dict[str, Plan]:
    plans = {}
    for name, job in jobs.items():
        with in_phase(name):
            plans[name] = Plan(job.changed(changes.get(name) or {}))
    return plans


def _phase_lines(jobs: Mapping[str, Job], lines_of: Callable[[str, Job], Iterable[str]]) -> list[str]:
    """The lines of all phases. Each names its phase, unless all phases have it."""
    lines = {}
    for name, job in jobs.items():
        with in_phase(name):
            lines[name] = list(lines_of(name, job))
    named = (
        line if all(line in others for others in lines.values()) else f"In the phase `{name}`: {line}"
        for name, own in lines.items()
        for line in own
    )
    return list(dict.fromkeys(named))


def _notes_on_lengths(_: str, job: Job) -> Iterator[str]:
    yield from require_lengths(job.recipe, job.model.config)
    if job.is_supervised:
        yield (
            f"The estimate assumes that every row has {job.example_tokens:,} tokens, as `data.max_prompt_tokens` and "
            "`data.max_response_tokens` allow. Lower those to your data's lengths for a closer estimate."
        )


def _without_a_plan(**known: Any) -> dict[str, Any]:
    """The same JSON fields as a plan has."""
    empty: dict[str, Any] = {"roles": {}, "placement": [], "loads": [], "disk_gib": {}, "overrides": [], "phases": []}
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
                "devices": sum(len(group.devices) for group in plan.device_groups if group.role == role),
                "memory_gib": _gib(footprint.peak),
                "parts_gib": {part: _gib(size) for part, size in footprint.parts.items()},
                "offloaded_gib": _gib(footprint.host),
            }
            for role, footprint in _fullest_devices(plan).items()
        },
        "placement": [
            {"role": group.role, "name": group.title, "node": device // per_node, "device": device % per_node}
            for group in plan.device_groups
            for device in group.devices
        ],
        "loads": [
            {"kind": load.kind, "memory_gib": _gib(load.needed), "limit_gib": load.room and _gib(load.room)}
            for load in plan.loads
        ],
        "disk_gib": {name: _gib(size) for name, size in disk_bytes(job).items()},
    }


def _all_sections(plans: Mapping[str, Plan]) -> Iterator[str]:
    job = next(iter(plans.values())).job
    model = f"{job.recipe.model.path}: {job.model.parameters:,} parameters, in {job.precision}"
    if "" in plans:  # a recipe without phases
        head, *rest = _sections(plans[""])
        yield from (f"{model}\n{head}", *rest)
        return
    yield model
    for name, each in plans.items():
        head, *rest = _sections(each)
        yield from (f"Phase `{name}`: {head}", *rest)
    devices = max(each.devices.in_use for each in plans.values())
    disk = sum(sum(disk_bytes(each.job).values()) for each in plans.values())
    yield f"All phases: {devices} devices, and up to {amount(disk)} of disk"


def _sections(plan: Plan) -> list[str]:
    """One phase's heading, placement table, memory table and totals."""
    job, recipe, roles = plan.job, plan.job.recipe, _fullest_devices(plan)
    row, disk = longest_row(job, job.model.config, recipe.train.parallel), disk_bytes(job)
    engines = f"{recipe.train.backend} trains and {recipe.rollout.backend} generates{', colocated' * job.colocates}"
    if job.is_supervised:
        engines = f"{recipe.train.backend} trains and then {recipe.rollout.backend} evaluates"
    head = (
        f"{plan.devices.in_use} x {recipe.pool.device or next(iter(job.accelerator.models))}, "
        f"{engines}, with up to {row.tokens:,} tokens in a micro-batch"
    )
    placement = [[group.title, _places(group.devices, plan.devices.per_node)] for group in plan.device_groups]
    figures: dict[str, list[int]] = {part: [each.most(part) for each in roles.values()] for part in get_args(Part)}
    figures["peak"] = [each.peak for each in roles.values()]
    figures["offloaded"] = [each.host for each in roles.values()]
    memory = [[name, *(f"{n / GIB:.2f}" if n else "" for n in sizes)] for name, sizes in figures.items() if any(sizes)]
    stored = f"Disk: {checkpoints_at_once(job)} x {amount(job.trainer_memory.checkpoint())} for checkpoints, "
    stored += f"{amount(disk['export'])} for the export"
    if disk["sync"]:
        stored += f", {amount(disk['sync'])} for weight syncs"
    loads = [str(load)[0].upper() + str(load)[1:] for load in plan.loads]
    return [
        head,
        _table(placement, "<"),
        _table([["GiB per device", *roles], *memory], ">"),
        "\n".join([*loads, stored]),
    ]


def _fullest_devices(plan: Plan) -> dict[str, Footprint]:
    by_role = groupby(plan.device_groups, key=lambda group: group.role)
    return {role: max((group.footprint for group in groups), key=lambda each: each.peak) for role, groups in by_role}


def _places(devices: Sequence[int], per_node: int) -> str:
    """Ranges of consecutive devices, as in `node 0: devices 0-3`."""
    runs = groupby(enumerate(sorted(devices)), key=lambda pair: (pair[1] // per_node, pair[1] - pair[0]))
    spans = [(node, [device % per_node for _, device in run]) for (node, _), run in runs]
    return ", ".join(f"node {node}: " + (f"devices {n[0]}-{n[-1]}" if n[1:] else f"device {n[0]}") for node, n in spans)


def _table(rows: list[list[str]], align: str) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    cells = ([name.ljust(first), *map(format, rest, (f"{align}{width}" for width in widths))] for name, *rest in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def _gib(size: int) -> float:
    return round(size / GIB, 6)
