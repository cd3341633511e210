"""A change or a layout that the plan names is taken as a user would: as overrides, through the checks before a run."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from reprise.artifacts.errors import InputError
from reprise.engines.planning.job import as_overrides
from reprise.engines.planning.plan import Plan
from reprise.engines.planning.search import propose, smallest_change
from reprise.engines.planning.verdict import advice
from reprise.tasks.checks.preflight import preflight
from tests.engines.planning.jobs import CONFIGS, job_of, write_configs
from tests.files import write_rows

REMOTE = "pool.kind=existing pool.address=http://head.invalid:8265"
LONG = "rollout.max_new_tokens=8192 train.micro_batch_tokens=16384 rollout.cache_tokens=262144 rollout.prompts=32"
RECIPES = st.sampled_from(
    [
        ("4b", ""),
        ("4b", f"{LONG} pool.accelerator=npu placement.colocate=true rollout.sync=disk"),
        ("4b", "algorithm.teacher.path=30b placement.reference.devices=1"),
        ("4b", "train.parallel.pipeline=2 train.raw.num_layers_in_first_pipeline_stage=10"),
        ("30b", f"{LONG} algorithm.kl.coefficient=0.1"),
        ("30b", "train.backend=fsdp algorithm.kl.coefficient=0.1 placement.reference.devices=1"),
        ("27b", f"{LONG} train.backend=fsdp"),
    ]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_configs(tmp_path_factory.mktemp("configs"))
    write_rows(folder / "rows.jsonl", [{"question": "1 + 1", "answer": "2"}])
    for name, file in ((name, file) for name in CONFIGS for file in ("tokenizer.json", "model.safetensors")):
        (folder / name / file).touch()
    return folder


def taken(folder, model, overrides, change):
    job = job_of(folder, model, " ".join([overrides, REMOTE, *as_overrides(change)]))
    preflight(job.recipe)
    return Plan(job)


@settings(max_examples=15, phases=[Phase.generate])
@given(RECIPES, st.integers(20, 48))
def test_the_change_fits_and_passes_the_checks(folder, recipe, gib):
    model, overrides = recipe[0], f"{recipe[1]} pool.memory_gib={gib}"
    job = job_of(folder, model, overrides)
    assert not Plan(job).fits
    assert taken(folder, model, overrides, smallest_change(job)).fits


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("pool.memory_gib=64", "train.offload_optimizer=true"),
        ("train.parallel.tensor=4 rollout.cache_tokens=1600000", "rollout.cache_tokens=400000"),
        ("train.parallel.tensor=2 train.micro_batch_tokens=65536 rollout.prompts=64", "train.micro_batch_tokens=8192"),
        ("train.parallel.tensor=2 rollout.max_new_tokens=32000 rollout.cache_tokens=40000", "train.recompute=full"),
        # Master weights and moments are 12 bytes a parameter, the weights 2, pinning adds a third, and 15% stay free.
        (
            "placement.colocate=true pool.kind=kuberay pool.kubernetes.limits=true pool.kubernetes.worker_memory_gib=9",
            "pool.kubernetes.worker_memory_gib=83",
        ),
        (
            "train.parallel.data=2 train.offload_optimizer=true pool.memory_gib=30",
            "train.parallel.tensor=2 train.parallel.data=1",
        ),
    ],
)
def test_the_change_is_for_what_is_too_large(folder, overrides, expected):
    job = job_of(folder, "4b", overrides)
    assert not Plan(job).fits and as_overrides(smallest_change(job)) == expected.split()


def test_more_devices_are_named_only_if_no_setting_would_do(folder):
    needed = Plan(job_of(folder, "4b", "train.recompute=full train.offload_optimizer=true")).fullest.needed / 2**30
    job = job_of(folder, "4b", f"train.recompute=full pool.memory_gib={needed / 0.99}")
    assert advice(job, smallest_change(job)).endswith("though near the limit: train.offload_optimizer=true")


def test_a_replica_keeps_a_size_that_its_raw_settings_divide(folder):
    overrides = "rollout.tensor=4 rollout.raw.dp-size=4 rollout.raw.enable-dp-attention=true"
    assert taken(folder, "4b", overrides, propose(job_of(folder, "4b", overrides), 12)).fits


def test_adapters_are_the_last_resort(folder):
    assert smallest_change(job_of(folder, "4b", "pool.accelerator=cpu pool.memory_gib=48"))["train.lora.rank"]
    assert smallest_change(job_of(folder, "4b", "pool.memory_gib=0.5")) is None


@settings(max_examples=15, phases=[Phase.generate])
@given(RECIPES, st.sampled_from([8, 12, 16, 24, 64]))
def test_a_proposal_uses_the_devices_and_passes_the_checks(folder, recipe, devices):
    plan = taken(folder, *recipe, propose(job_of(folder, *recipe), devices))
    assert plan.fits and plan.devices.in_use == devices


def test_a_proposal_replaces_a_layout_that_cannot_work_and_keeps_one_that_does(folder):
    wrong = "train.parallel.tensor=3"
    assert taken(folder, "4b", wrong, propose(job_of(folder, "4b", wrong), 4)).fits
    assert propose(job_of(folder, "4b", "train.parallel.pipeline=3"), 4) == {}
    assert propose(job_of(folder, "30b"), 2) is None
    with pytest.raises(InputError, match="from 1 to"):
        propose(job_of(folder, "4b"), 0)
