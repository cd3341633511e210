"""`rollout.raw` and the limits of each release, as the control plane checks them."""

import json
import re

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.schema import Recipe
from reprise.engines.inference.flags import read_raw, with_raw
from reprise.engines.inference.sglang.backend import SGLANG, Sglang
from reprise.engines.inference.sglang.server import overridden

PINNED = ["0.5.10", "0.5.15", "0.5.15.post1", "0.5.21"]
REFERENCE = {
    "mem-fraction-static": "0.75",
    "cuda_graph_bs": ("4", "8", "128"),
    "disable-radix-cache": "true",
    "attention-backend": "ascend",
    "chunked-prefill-size": "32768",
    "max-prefill-tokens": "4000",
    "dp-size": "2",
    "enable-dp-attention": "true",
    "enable-dp-lm-head": "true",
}


@pytest.fixture
def recipe(tmp_path):
    def make(raw, accelerator="npu", model_type="qwen3"):
        sizes = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
        sizes += " max_position_embeddings num_experts num_experts_per_tok moe_intermediate_size"
        config = {
            "model_type": model_type,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e4,
            "norm_topk_prob": True,
            **dict.fromkeys(sizes.split(), 8),
        }
        (tmp_path / "config.json").write_text(json.dumps(config))
        for name in ("tokenizer.json", "model.safetensors"):
            (tmp_path / name).touch()
        return Recipe(
            model={"path": str(tmp_path)},
            data={"train": {"path": "train.jsonl"}},
            eval={"sets": [{"path": "test.jsonl"}]},
            pool={"accelerator": accelerator},
            rollout={"raw": raw, "tensor": 2},
        )

    return make


@pytest.mark.parametrize("release", PINNED)
@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"mem_fraction_statik": "0.5"}, "Did you mean `mem-fraction-static`?"),
        ({"--page-size": "1"}, "Did you mean `page-size`?"),
        ({"mem-fraction": "0.5"}, "is no flag of SGLang"),  # its parser would take the abbreviation
        ({"prefill-round-robin-balance": "true"}, "is no flag of SGLang"),  # it would take this and do nothing
        ({"tensor-parallel-size": "2"}, "`rollout.tensor`"),
        ({"tp_size": "2"}, "`rollout.tensor`"),
        ({"model": "other"}, "`model.path`"),
        ({"dist-timeout": "5"}, "`pool.timeout_seconds`"),
        ({"device": "npu"}, "`pool.accelerator`"),
        ({"load-format": "auto"}, "come from the trainer"),
        ({"enable-nccl-nvls": "true"}, "both ends of an update"),
        ({"quantization": "fp8"}, "quantised"),
        ({"tool-call-parser": "qwen"}, "no effect"),
        ({"pipeline-parallel-size": "2"}, "all take each update"),
        ({"disable-radix-cache": "1"}, "takes true or false"),
        ({"page-size": "many"}, "takes whole numbers"),
        ({"page-size": ("1", "2")}, "takes one value"),
        ({"gc-threshold": ()}, "takes a list of values"),
        ({"log-requests-target": ("stdout", "--load-format=auto")}, "takes a list of values"),
        ({"sampling-backend": "best"}, "takes one of ascend, flashinfer"),
        ({"ep-size": "2", "expert_parallel_size": "2"}, "one setting"),
        ({"data-parallel-size": "2"}, "Use `rollout.replicas`"),
        ({"enable-dp-attention": "true", "enable-dp-lm-head": "true"}, "SGLang ignores"),
        ({"enable-dp-attention": "true", "dp-size": "4"}, "must divide `rollout.tensor`"),
        ({"ep-size": "0"}, "must divide `rollout.tensor`"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_a_bad_setting_is_refused_with_its_fix(recipe, release, raw, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Sglang().require(release, recipe(raw))


def test_flags_are_those_of_the_release(recipe):
    for release in ("0.5.10", "0.5.13", "0.5.15", "0.5.15.post1"):
        Sglang().require(release, recipe(REFERENCE))
    with pytest.raises(InputError, match=r"cuda_graph_bs` is no flag of SGLang 0\.5\.21"):
        Sglang().require("0.5.21", recipe(REFERENCE))
    Sglang().require("0.5.13", recipe({"cuda-graph-bs-decode": "4"}))
    with pytest.raises(InputError, match="Did you mean `cuda-graph-bs`"):
        Sglang().require("0.5.10", recipe({"cuda-graph-bs-decode": "4"}))


@pytest.mark.parametrize(("release", "message"), [("0.5.9", "0.5.10 or later"), ("main", "Pin one")])
def test_a_release_that_was_never_checked_is_refused(recipe, release, message):
    with pytest.raises(InputError, match=message):
        Sglang().require(release, recipe({}))


def test_experts_are_refused_only_where_the_release_transposes_them(recipe):
    Sglang().require("0.5.15", recipe({}, "npu", "qwen3_moe"))
    Sglang().require("0.5.10", recipe({}, "cuda", "qwen3_moe"))
    for release in ("0.5.10", "0.5.12"):
        with pytest.raises(InputError, match="cannot update the weights of a model with experts"):
            Sglang().require(release, recipe({}, "npu", "qwen3_moe"))


def test_raw_settings_take_the_place_of_defaults():
    flags = Sglang().flags("0.5.15")
    raw = {
        "page_size": "64",
        "sleep-on-idle": "False",
        "disable-radix-cache": "true",
        "cuda-graph-bs": ("4", "8"),
        "crash-dump-folder": "-a b$",
    }
    defaults = ["--port=1", "--page-size=128", "--sleep-on-idle", "--cuda-graph-bs-decode=2"]
    assert with_raw(defaults, read_raw(raw, flags, SGLANG, "0.5.15"), flags) == [
        *("--port=1", "--page-size=64", "--disable-radix-cache"),
        *("--cuda-graph-bs", "4", "8", "--crash-dump-folder=-a b$"),
    ]


def test_false_gives_the_opposite_flag_where_there_is_one():
    flags = Sglang().flags("0.5.21")
    assert with_raw([], read_raw({"dcp-replicate-q-proj": "false"}, flags, SGLANG, ""), flags) == [
        "--no-dcp-replicate-q-proj"
    ]


def test_a_value_that_the_server_chose_or_shared_out_is_not_overridden():
    asked = {"kernel": "auto", "graphs": {"decode": {"max_bs": 8}}, "chunked_prefill_size": 8, "page_size": 1}
    used = {"kernel": "triton", "graphs": {"decode": {"max_bs": 8, "bs": [8]}}, "chunked_prefill_size": 4}
    assert overridden(asked, {**used, "page_size": 128, "dp_size": 2}) == ["`page-size` is 128 instead of 1"]
    assert overridden(asked, {**used, "page_size": 1, "dp_size": 1}) == ["`chunked-prefill-size` is 4 instead of 8"]
