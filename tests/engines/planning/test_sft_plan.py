"""Plans for supervised fine-tuning, and for the lengths of a run."""

import pytest

from reprise.engines.planning.job import Job, as_overrides
from reprise.engines.planning.plan import Plan, checkpoints_at_once, disk_bytes
from reprise.engines.planning.search import propose
from reprise.engines.planning.verdict import require_memory
from tests.engines.planning.jobs import job_of, recipe_of, write_configs

SFT = "algorithm.name=sft"
VALIDATED = "validation.sets.0.path=rows.jsonl"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_configs(tmp_path_factory.mktemp("configs"))


@pytest.mark.parametrize("settings", ["", "placement.colocate=true", "rollout.sync=disk pool.accelerator=npu"])
def test_the_generator_follows_on_the_trainers_device_and_nothing_is_synced(folder, settings):
    plan = Plan(job_of(folder, "4b", f"{SFT} {settings}"))
    assert [(group.role, list(group.devices)) for group in plan.device_groups] == [("trainer", [0]), ("generator", [0])]
    assert not any(group.footprint.most("sync") for group in plan.device_groups) and not disk_bytes(plan.job)["sync"]
    assert "sync" not in {load.kind for load in plan.loads}


def test_a_host_holds_the_trainer_or_the_generators_and_never_both(folder):
    def needed(settings):
        return Plan(job_of(folder, "4b", f"{SFT} pool.accelerator=cpu {settings}")).fullest.needed

    assert needed("") == needed("rollout.replicas=2") < needed("rollout.replicas=32")


def test_activations_follow_the_longest_prompt_with_its_response(folder):
    def activations(settings="", **data):
        return (
            Plan(Job.of(recipe_of(folder, "4b", f"{SFT} {settings}"), **data))
            .device_groups[0]
            .footprint.most("activations")
        )

    assert activations() == activations("rollout.max_new_tokens=9000 rollout.samples=2")
    assert activations() == activations(prompt_tokens=1024, example_tokens=1024 + 4096)
    assert activations(prompt_tokens=20, example_tokens=30) < activations() / 5
    assert activations("data.max_response_tokens=999999") == activations(example_tokens=40960)


@pytest.mark.parametrize(
    ("settings", "rows", "expected"),
    [
        ("", 0, 2),
        ("train.max_minutes=5", 0, 3),
        (f"{SFT} train.epochs=1", 0, 3),
        (f"{SFT} train.epochs=1", 160, 1),
        (f"{SFT} {VALIDATED}", 0, 4),
        (f"{SFT} {VALIDATED} train.steps=20 validation.every=10", 0, 2),
    ],
)
def test_the_disk_holds_the_newest_checkpoints_the_best_and_the_one_being_written(folder, settings, rows, expected):
    assert checkpoints_at_once(Job.of(recipe_of(folder, "4b", settings), rows=rows)) == expected


@pytest.mark.parametrize("devices", [7, 16])
def test_a_proposal_gives_the_trainer_every_device(folder, devices):
    overrides = " ".join(as_overrides(propose(job_of(folder, "4b", f"{SFT} rollout.replicas=7"), devices)))
    plan = Plan(job_of(folder, "4b", f"{SFT} rollout.replicas=7 {overrides}"))
    assert plan.fits and plan.devices.ranks == plan.devices.in_use == devices and "colocate" not in overrides


def test_a_runs_advice_names_the_phase(folder):
    recipe = recipe_of(folder, "4b", f"{SFT} pool.memory_check=warn")
    assert " phases.1.train." in require_memory(Job.of(recipe, phase=1))
