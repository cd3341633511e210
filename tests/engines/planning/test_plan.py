"""Sums that can be made by hand, and what shares which memory. Real ranks are in test_against_ranks.py."""

import json
from unittest.mock import Mock

import pytest

from reprise.artifacts.errors import InputError
from reprise.engines.inference.vllm import cache
from reprise.engines.models.param_count import UncountableError, count_parameters
from reprise.engines.planning.generator import free_cache_tokens
from reprise.engines.planning.job import Job
from reprise.engines.planning.plan import Plan, disk_bytes
from reprise.engines.planning.verdict import require_memory, short_of_host_memory, verdict
from reprise.flows.recipe_files import read_recipe
from tests.engines.planning.jobs import HYBRID, job_of, recipe_of, write_configs
from tests.tasks.test_shipped_recipes import MODELS

GIB = 2**30
# By transformers, on the meta device.
PARAMETERS = {"4b": 4_022_468_096, "30b": 30_532_122_624, "27b": 27_356_728_560, "35b": 35_107_181_936}
SMALL, FSDP, ON_HOST = PARAMETERS["4b"], "train.backend=fsdp", "pool.accelerator=cpu"


@pytest.fixture
def folder(tmp_path):
    return write_configs(tmp_path)


@pytest.fixture
def plan(folder):
    return lambda overrides="", model="4b": Plan(job_of(folder, model, overrides))


def of(plan, role):
    return next(group.footprint for group in plan.device_groups if group.role == role)


def load(plan, words):
    (found,) = [each for each in plan.loads if words in each.what]
    return found


def test_counts_parameters(folder):
    assert {name: count_parameters(folder / name).parameters for name in PARAMETERS} == PARAMETERS


def test_does_not_guess(folder):
    with pytest.raises(UncountableError, match="`gpt2` are not known"):
        count_parameters(folder / "unknown")
    with pytest.raises(UncountableError, match="for the teacher"):
        job_of(folder, "4b", f"{FSDP} algorithm.teacher.path=unknown")
    text = {key: value for key, value in HYBRID["text_config"].items() if key != "head_dim"}
    (folder / "27b/config.json").write_text(json.dumps(HYBRID | {"text_config": text}))
    with pytest.raises(UncountableError, match="no `head_dim`"):
        count_parameters(folder / "27b")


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
    hybrid = f"{FSDP} rollout.tensor=8 rollout.concurrency=9 rollout.cache_tokens=16384"
    uncached = of(plan(f"{hybrid} rollout.raw.disable-radix-cache=true", "27b"), "generator")
    assert uncached.most("kv_cache") == 16384 * 16 * 2 * 256 * 2  # each of the 8 ranks has one of the 4 heads
    assert uncached.most("states") == 10 * 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2) / 8
    assert of(plan(hybrid, "27b"), "generator").most("states") == round(0.9 * uncached.most("kv_cache"))


@pytest.mark.parametrize(
    ("model", "layers", "attending", "heads", "width", "reuses"),
    [("4b", 36, 36, 4, 128, True), ("27b", 64, 16, 2, 256, True), ("27b", 64, 16, 2, 256, False)],
)
def test_vllms_cache_is_what_its_server_is_given(plan, monkeypatch, model, layers, attending, heads, width, reuses):
    monkeypatch.setattr(cache, "_state_bytes", lambda _: (48 * 128 * 128 * 4 + 3 * 10240 * 2) // 2)
    config = Mock(**{"cache_config.block_size": None, "scheduler_config.max_num_seqs": 10})
    config.cache_config.enable_prefix_caching = reuses
    config.model_config.configure_mock(is_hybrid=layers > attending, dtype=Mock(itemsize=2))
    sizes = {"num_layers": layers, "num_layers_by_block_type": attending, "num_kv_heads": heads, "head_size": width}
    config.model_config.configure_mock(**{f"get_{name}.return_value": size for name, size in sizes.items()})
    replica = f"rollout.backend=vllm rollout.tensor=2 rollout.raw.enable-prefix-caching={reuses}"
    planned = plan(f"{FSDP} {replica} rollout.concurrency=9 rollout.cache_tokens=5000", model)
    assert of(planned, "generator").most("kv_cache", "states") == cache.cache_bytes(config, 5000)


def test_data_parallel_attention_copies_attention_and_the_cache(plan):
    divided, copied = (of(plan(f"rollout.tensor=2 {raw}"), "generator") for raw in ("", "rollout.raw.dp-size=2"))
    assert copied.most("kv_cache") == 2 * divided.most("kv_cache")
    assert copied.most("weights") - divided.most("weights") == 36 * 2560 * 2 * (4096 + 1024)


def test_who_sits_where(plan):
    overrides = "train.parallel.pipeline=2 rollout.replicas=2 rollout.tensor=[2,1] algorithm.teacher.path=30b "
    groups = plan(overrides + "placement.reference.devices=1").device_groups
    assert {group.title: list(group.devices) for group in groups} == {
        **{"trainer, stage 0": [2], "trainer, stage 1": [3], "teacher": [4]},
        **{"replica 0": [0, 1], "replica 1": [5]},
    }
    assert groups[2].footprint.most("weights") == pytest.approx(2 * PARAMETERS["30b"], rel=1e-6)


def test_the_reference_is_on_the_trainers_devices_unless_adapters_make_it_free(plan):
    kl = "algorithm.kl.coefficient=0.1"
    assert of(plan(f"{FSDP} {kl} train.parallel.data=2"), "trainer").most("reference") == SMALL
    assert not of(plan(f"{FSDP} {kl} train.lora.rank=8"), "trainer").most("reference")
    assert not of(plan(f"{kl} placement.reference.devices=1"), "trainer").most("reference")


def test_colocated_roles_take_turns(plan):
    apart, together = plan("rollout.cache_tokens=400000"), plan("rollout.cache_tokens=400000 placement.colocate=true")
    assert together.devices.in_use == 1 and together.fullest.needed == apart.fullest.needed
    embedding = 2 * 151936 * 2560  # the largest bucket, of which each side holds three
    assert load(together, "during a sync").needed == pytest.approx(4 * SMALL + 6 * embedding, rel=0.01)
    assert apart.host_load is None and load(together, "host").needed == pytest.approx(14 * SMALL * 4 / 3, rel=1e-3)


@pytest.mark.parametrize(
    ("overrides", "share"),
    [("", 0.8), ("placement.colocate=true", 0.7), ("rollout.raw.mem-fraction-static=0.5", 0.5)],
)
def test_a_cache_without_a_size_takes_what_the_weights_leave_of_the_engines_share(plan, overrides, share):
    job = plan(f"rollout.max_new_tokens=30000 {overrides}").job
    assert free_cache_tokens(job, 1) == pytest.approx((share * 80 * GIB - 2 * SMALL) / (36 * 2 * 8 * 128 * 2), abs=1)
    assert free_cache_tokens(plan(overrides).job, 1) == 64 * (1024 + 256 + 8)  # no more could be in use


def test_on_a_host_a_cache_without_a_size_is_small_but_holds_a_response(plan):
    assert plan(ON_HOST).job.cache_tokens == 16384
    assert plan(f"{ON_HOST} rollout.max_new_tokens=30000").job.cache_tokens == 1024 + 30000 + 8


def test_a_replica_must_fit_within_sglangs_share(plan):
    large = "pool.accelerator=npu train.parallel.tensor=4 rollout.cache_tokens=330000"
    assert of(plan(large), "generator").peak < 64 * GIB and not plan(large).fits
    assert plan(f"{large} rollout.raw.mem-fraction-static=0.9").fits


def test_roles_on_a_host_share_its_memory(plan):
    both = plan(f"{ON_HOST} pool.memory_gib=1000")
    peaks = [group.footprint.peak for group in both.device_groups]
    assert not plan(f"{ON_HOST} pool.memory_gib={(max(peaks) + sum(peaks)) / 2 / GIB}").fits
    assert plan(f"{ON_HOST} pool.memory_gib=1000 pool.nodes=2").fullest == both.fullest  # they are on this machine
    remote = f"{ON_HOST} pool.nodes=2 pool.kind=kuberay"
    assert plan(remote).fits is None and plan(remote).loads[0].needed < both.fullest.needed
    assert plan(f"{remote} pool.kubernetes.limits=true").fits is False


@pytest.mark.parametrize("accelerator", ["npu", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_each_shipped_recipe_for_devices_fits_with_the_margin_free(folder, monkeypatch, name, accelerator):
    monkeypatch.setenv("REPRISE_HOME", str(folder))
    recipe = read_recipe(name, [f"model.path={name.split('-')[1]}", f"pool.accelerator={accelerator}"], folder)
    assert verdict(Plan(Job.of(recipe))) == "It fits."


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

    assert [group.role for group in Plan(job()).device_groups] == ["generator"] and Plan(job()).fits
    with pytest.raises(InputError, match=r"1 more device: rollout\.tensor=2$"):
        require_memory(job("pool.device=a100-40g"))


def test_a_host_that_cannot_hold_what_is_offloaded_is_told(plan):
    job = plan("train.offload_optimizer=true").job
    gib = 8 * PARAMETERS["4b"] / 2**30 * 4 / 3  # the moments, pinned
    assert short_of_host_memory(job, 1.01 * gib) is None
    assert f"about {gib:.0f} GiB" in short_of_host_memory(job, 0.99 * gib)
