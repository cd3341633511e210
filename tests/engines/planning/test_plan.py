"""Sums that can be made by hand, and what shares which memory. Real ranks are in test_against_ranks.py."""

import json

import pytest

from reprise.artifacts.errors import InputError
from reprise.engines.planning.census import UncountableError, take_census
from reprise.engines.planning.host import fits_on_host
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan
from reprise.engines.planning.storage import disk_bytes
from reprise.engines.planning.verdict import require_memory
from tests.engines.planning.jobs import HYBRID, job_of, recipe_of, write_configs

GIB = 2**30
# By transformers, on the meta device.
PARAMETERS = {"4b": 4_022_468_096, "30b": 30_532_122_624, "27b": 27_356_728_560}
SMALL, FSDP, ON_HOST = PARAMETERS["4b"], "train.backend=fsdp", "pool.accelerator=cpu"


@pytest.fixture
def folder(tmp_path):
    return write_configs(tmp_path)


@pytest.fixture
def plan(folder):
    return lambda overrides="", model="4b": Plan(job_of(folder, model, overrides))


def of(plan, role):
    return next(team.footprint for team in plan.teams if team.role == role)


def load(plan, words):
    (found,) = [each for each in plan.loads if words in each.what]
    return found


def test_counts_parameters(folder):
    assert {name: take_census(folder / name).parameters for name in PARAMETERS} == PARAMETERS


def test_does_not_guess(folder):
    with pytest.raises(UncountableError, match="`gpt2` are not known"):
        take_census(folder / "unknown")
    with pytest.raises(UncountableError, match="for the teacher"):
        job_of(folder, "4b", f"{FSDP} algorithm.teacher.path=unknown")
    text = {key: value for key, value in HYBRID["text_config"].items() if key != "head_dim"}
    (folder / "27b/config.json").write_text(json.dumps(HYBRID | {"text_config": text}))
    with pytest.raises(UncountableError, match="no `head_dim`"):
        take_census(folder / "27b")


@pytest.mark.parametrize(
    ("overrides", "on_device", "on_host"),
    [
        ("", (2, 4, 12), 0),
        ("train.parallel.data=4", (2, 4, 3), 0),
        ("train.parallel.tensor=2 train.parallel.context=2", (1, 2, 3), 0),
        ("model.precision=float32", (4, 4, 8), 0),
        (f"{FSDP} train.parallel.data=4", (1, 1, 2), 0),
        (f"{FSDP} train.parallel.data=4 train.offload_weights=true", (0, 0, 0), 4),
    ],
)
def test_bytes_for_each_parameter(plan, overrides, on_device, on_host):
    trainer = of(plan(overrides), "trainer")
    found = [trainer.most(part) / SMALL for part in ("weights", "gradients", "optimizer")]
    assert [*found, trainer.host / SMALL] == pytest.approx([*on_device, on_host], rel=1e-3)


def test_only_attention_has_a_cache_and_only_linear_attention_states(plan):
    assert of(plan("rollout.cache_tokens=1000"), "generator").most("kv_cache", "states") == 1000 * 36 * 2 * 8 * 128 * 2
    for backend in ("sglang", "vllm"):
        hybrid = of(
            plan(f"{FSDP} rollout.backend={backend} rollout.tensor=8 rollout.concurrency=9", "27b"), "generator"
        )
        assert hybrid.most("kv_cache") == 16384 * 16 * 2 * 256 * 2  # each of the 8 ranks has one of the 4 heads
        assert hybrid.most("states") == 10 * 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2) / 8


def test_who_sits_where(plan):
    overrides = "train.parallel.pipeline=2 rollout.replicas=2 rollout.tensor=[2,1] algorithm.teacher.path=30b "
    teams = plan(overrides + "placement.reference.devices=1").teams
    assert {team.title: list(team.devices) for team in teams} == {
        **{"trainer, stage 0": [2], "trainer, stage 1": [3], "teacher": [4]},
        **{"replica 0": [0, 1], "replica 1": [5]},
    }
    assert teams[2].footprint.most("weights") == pytest.approx(2 * PARAMETERS["30b"], rel=1e-6)


def test_the_reference_is_on_the_trainers_devices_unless_adapters_make_it_free(plan):
    kl = "algorithm.kl.coefficient=0.1"
    assert of(plan(f"{FSDP} {kl} train.parallel.data=2"), "trainer").most("reference") == SMALL
    assert not of(plan(f"{FSDP} {kl} train.lora.rank=8"), "trainer").most("reference")
    assert not of(plan(f"{kl} placement.reference.devices=1"), "trainer").most("reference")


def test_colocated_roles_take_turns(plan):
    apart, together = plan("rollout.cache_tokens=400000"), plan("rollout.cache_tokens=400000 placement.colocate=true")
    assert together.devices.in_use == 1 and together.fullest.needed == apart.fullest.needed
    assert 4 * SMALL < load(together, "during a sync").needed < 5 * SMALL
    assert load(together, "host").needed - load(apart, "host").needed == pytest.approx(14 * SMALL, rel=1e-3)


def test_a_replica_must_fit_within_sglangs_share(plan):
    large = "pool.accelerator=npu train.parallel.tensor=4 rollout.cache_tokens=330000"
    assert of(plan(large), "generator").peak < 64 * GIB and not plan(large).fits
    assert plan(f"{large} rollout.raw.mem-fraction-static=0.9").fits


def test_roles_on_a_host_share_its_memory(plan):
    both = plan(f"{ON_HOST} pool.memory_gib=1000")
    peaks = [team.footprint.peak for team in both.teams]
    assert not plan(f"{ON_HOST} pool.memory_gib={(max(peaks) + sum(peaks)) / 2 / GIB}").fits
    assert plan(f"{ON_HOST} pool.memory_gib=1000 pool.nodes=2").fullest == both.fullest  # they are on this machine
    remote = f"{ON_HOST} pool.nodes=2 pool.kind=kuberay"
    assert plan(remote).fits is None and plan(remote).loads[0].needed < both.fullest.needed
    assert plan(f"{remote} pool.kubernetes.limits=true").fits is False


def test_any_recipe_can_be_held_against_a_hosts_memory(folder):
    recipe = recipe_of(folder, "4b", "pool.device=h100 pool.kind=kuberay pool.memory_gib=1")
    assert [fits_on_host(recipe, gib * GIB) for gib in (80, 200)] == [False, True]
    assert fits_on_host(recipe_of(folder, "unknown", FSDP), GIB) is None


def test_disk(folder):
    assert disk_bytes(job_of(folder, "4b", "train.steps=500 rollout.sync=disk")) == {
        "checkpoints": 3 * 14 * SMALL,
        "export": 2 * SMALL,
        "sync": 2 * SMALL,
    }
    adapters = job_of(folder, "4b", f"{FSDP} train.steps=1 train.lora.rank=8 train.lora.targets=[q_proj]")
    assert disk_bytes(adapters)["checkpoints"] == 12 * 36 * 8 * (2560 + 4096)


def test_refuses_only_what_is_clearly_over(folder, plan):
    needed = plan().fullest.needed / GIB

    def check(share, more=""):
        return require_memory(job_of(folder, "4b", f"pool.memory_gib={needed / share} {more}"))

    assert check(0.8) is None and "near the limit" in check(0.9) and "does not fit" in check(1.1)
    with pytest.raises(InputError, match=r"(?s)not calibrated.*pool\.memory_check=warn.*smallest change"):
        check(1.2)
    assert "does not fit" in check(1.2, "pool.memory_check=warn")


def test_a_run_that_only_evaluates_has_only_generators(folder):
    def job(overrides=""):
        return Job.of(recipe_of(folder, "30b", overrides).without_training(), trains=False)

    assert [team.role for team in Plan(job()).teams] == ["generator"] and require_memory(job()) is None
    with pytest.raises(InputError, match=r"1 more device: rollout\.tensor=2$"):
        require_memory(job("pool.device=a100-40g"))
