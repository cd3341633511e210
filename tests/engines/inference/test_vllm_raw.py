"""What the control plane refuses of a recipe with vLLM."""

from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import accelerator_names
from reprise.engines.inference.base import GeneratorSettings
from reprise.engines.inference.flags import FlagTable, read_raw, with_raw
from reprise.engines.inference.vllm import server
from reprise.engines.inference.vllm.backend import TABLES, VLLM, Vllm
from reprise.flows.recipe_files import read_recipe

RELEASES = sorted(path.stem for path in TABLES.glob("*.json"))


def flags_of(release):
    return FlagTable.read(TABLES / f"{release}.json").flags


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("model_type", ["llama", "qwen3_vl"])
def test_each_release_has_the_flags_that_start_it(release, model_type, tmp_path):
    config = f'{{"model_type": "{model_type}", "vision_start_token_id": 6, "image_token_id": 7}}'
    (tmp_path / "config.json").write_text(config)
    for name in accelerator_names():
        settings = GeneratorSettings(tmp_path, name, "bfloat16", 8, 64, 1, 9, Path(), 2, 4, True, True, False, True)
        assert {each[2:].partition("=")[0] for each in server.flags(settings)} <= set(flags_of(release))


@pytest.mark.parametrize("release", RELEASES)
def test_a_raw_flag_replaces_a_default_and_json_stays_whole(release):
    raw, flags = {"enforce_eager": "false", "compilation-config": '{"a": 1}'}, flags_of(release)
    written = with_raw(["--enforce-eager", "--block-size=32"], read_raw(raw, flags, VLLM, release), flags)
    assert written == ["--block-size=32", "--no-enforce-eager", '--compilation-config={"a": 1}']


def test_the_share_of_memory_can_be_set_where_the_cache_takes_free_memory():
    overrides = ["rollout.raw.gpu-memory-utilization=0.6"]
    Vllm().require("0.23.0", read_recipe("qwen3-4b-grpo-vllm", overrides, Path.cwd()))


def test_qwen35_without_its_tower_needs_the_newer_release(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_text"}')
    Vllm().require_model("0.29.0", tmp_path)
    with pytest.raises(InputError, match="only with its vision tower"):
        Vllm().require_model("0.23.0", tmp_path)


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("rollout.raw.enforce-eagre=true", "no flag of vLLM 0.23.0. Did you mean `enforce-eager`"),
        ("rollout.raw.disable-radix-cache=true", "no flag of vLLM"),
        ("rollout.raw.gpu-memory-utilization=0.6", "follows from `rollout.cache_tokens`"),
        ("rollout.raw.logprobs-mode=raw_logprobs", "must come from the trained model alone"),
        ("rollout.raw.block-size=large", "takes whole numbers"),
        ("rollout.temperature=2.5", "`rollout.temperature` is above 2"),
        ("pool.environment.VLLM_USE_V2_MODEL_RUNNER=1", "Reprise needs to set itself"),
    ],
)
def test_what_cannot_work_is_refused(override, problem):
    with pytest.raises(InputError, match=problem):
        Vllm().require("0.23.0", read_recipe("demo", ["rollout.backend=vllm", override], Path.cwd()))
