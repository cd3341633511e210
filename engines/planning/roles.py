"""Who sits on which device, and what each holds there."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.planning import fsdp, megatron
from reprise.engines.planning.footprint import Footprint
from reprise.engines.planning.generator import generator_footprint
from reprise.engines.planning.job import Job
from reprise.engines.planning.sync import receiving
from reprise.engines.rl.placement import Devices

TRAINER, GENERATOR = "trainer", "generator"


@dataclass(frozen=True)
class Team:
    """Devices that do the same work: a replica, a pipeline stage, or all ranks of a role without stages."""

    role: str
    title: str
    devices: Sequence[int]
    """Numbered node after node."""
    footprint: Footprint
    """Of each device. Only a trainer's first has the sync's buffer."""


def teams_of(job: Job) -> list[Team]:
    recipe, rollout = job.recipe, job.recipe.rollout
    groups, replicas = Devices.of(recipe).seats(rollout.replicas)
    unused, teams = chain.from_iterable(groups), list[Team]()

    def seat(role: str, layout: Parallel, stages: list[Footprint]) -> None:
        for number, footprint in enumerate(stages):
            title = role.replace("_", " ") + f", stage {number}" * (len(stages) > 1)
            teams.append(Team(role, title, list(islice(unused, layout.ranks // len(stages))), footprint))

    if job.trains:
        seat(TRAINER, recipe.train.parallel, trainer_footprints(job))
        for key in scorers_of(job):
            role = "teacher" if key == "reference" and recipe.algorithm.teacher.path else key
            seat(role, getattr(recipe.placement, key).layout, scorer_footprints(job, key))
    footprints = {size: generator_footprint(job, size) for size in set(map(len, replicas))}
    return teams + [Team(GENERATOR, f"replica {n}", own, footprints[len(own)]) for n, own in enumerate(replicas)]


def scorers_of(job: Job) -> list[str]:
    """The keys in `placement` of those with devices of their own."""
    return [key for key in ("reference", "old_policy") if getattr(job.recipe.placement, key).devices]


def trainer_footprints(job: Job) -> list[Footprint]:
    return megatron.trainer_footprints(job) if job.is_megatron else fsdp.trainer_footprints(job)


def scorer_footprints(job: Job, key: str) -> list[Footprint]:
    of_backend = megatron.scorer_footprints if job.is_megatron else fsdp.scorer_footprints
    stages = of_backend(
        job, job.reference if key == "reference" else job.model, getattr(job.recipe.placement, key).layout
    )
    sync = receiving(job) * (key == "old_policy")
    return [Footprint(each.held, [*each.moments, {"sync": sync}], each.offloaded) for each in stages]
