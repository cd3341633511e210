"""The recipes for devices pass every check that comes before a pool, on a host whose vendor's tool is a stand-in."""

import json

import pytest

from reprise.artifacts.errors import InputError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.pools.base import DeviceRequest
from reprise.engines.pools.local import inherited_variables
from reprise.flows.cli import _execute
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.checks.preflight import preflight
from tests.engines.accelerators.vendor_tools import IDLE, install_tool, npu_table, printing
from tests.files import write_rows

QWEN3 = {"head_dim": 128, "num_attention_heads": 32, "vocab_size": 151936, "max_position_embeddings": 40960}
QWEN3 |= {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "hidden_act": "silu"}
DENSE = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": True}
DENSE |= {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
SPARSE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "tie_word_embeddings": False}
SPARSE |= {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4}
SPARSE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {"qwen3-4b-dapo": QWEN3 | DENSE, "qwen3-4b-grpo-vllm": QWEN3 | DENSE, "qwen3-30b-a3b-grpo": QWEN3 | SPARSE}
HYBRID = QWEN3 | {"head_dim": 256, "vocab_size": 248320, "full_attention_interval": 4, "linear_num_key_heads": 16}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}


def qwen3_5(model_type, layers, **sizes):
    kinds = (3 * ["linear_attention"] + ["full_attention"]) * (layers // 4)
    text = HYBRID | sizes | {"model_type": f"{model_type}_text", "num_hidden_layers": layers, "layer_types": kinds}
    return {"model_type": model_type, "text_config": text, "vision_start_token_id": 1, "image_token_id": 2}


MODELS["qwen3.5-27b-grpo"] = qwen3_5(
    "qwen3_5",
    64,
    hidden_size=5120,
    num_attention_heads=24,
    num_key_value_heads=4,
    intermediate_size=17408,
    linear_num_value_heads=48,
)
MODELS["qwen3.5-35b-a3b-grpo"] = qwen3_5(
    "qwen3_5_moe",
    40,
    hidden_size=2048,
    num_attention_heads=16,
    num_key_value_heads=2,
    linear_num_value_heads=32,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
)
REMOTE = ["pool.kind=existing", "pool.address=http://head.invalid:8265"]


@pytest.fixture
def checked(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    (tmp_path / "model").mkdir()
    for name in ("tokenizer.json", "model.safetensors"):
        (tmp_path / "model" / name).touch()
    write_rows(tmp_path / "rows.jsonl", [{"question": "1 + 1", "answer": "2"}])

    def checked(name, *overrides):
        (tmp_path / "model/config.json").write_text(json.dumps(MODELS[name]))
        files = ["model.path=./model", "data.train.path=rows.jsonl", "eval.sets.0.path=rows.jsonl"]
        recipe = read_recipe(name, [*files, *overrides], tmp_path)
        preflight(recipe)
        demand = DeviceRequest.of(recipe)
        return demand.nodes, demand.per_node

    return checked


@pytest.mark.parametrize(
    ("name", "accelerator", "devices"),
    [
        ("qwen3-4b-dapo", "npu", (1, 8)),
        ("qwen3-4b-dapo", "cuda", (1, 8)),
        ("qwen3-30b-a3b-grpo", "npu", (1, 16)),
        ("qwen3-30b-a3b-grpo", "cuda", (2, 8)),
        ("qwen3-4b-grpo-vllm", "npu", (1, 4)),
        ("qwen3-4b-grpo-vllm", "cuda", (1, 4)),
        ("qwen3.5-27b-grpo", "npu", (1, 16)),
        ("qwen3.5-27b-grpo", "cuda", (2, 8)),
        ("qwen3.5-35b-a3b-grpo", "npu", (1, 16)),
        ("qwen3.5-35b-a3b-grpo", "cuda", (2, 8)),
    ],
)
def test_each_moves_by_its_accelerator_alone(checked, name, accelerator, devices):
    assert checked(name, *REMOTE, f"pool.accelerator={accelerator}") == devices


@pytest.mark.integration
def test_geometry_is_rewarded_for_its_answer_and_its_form(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path))
    cases = [
        (r"<think>Halve it.</think> So \boxed{\frac{26}{3}}.", r"\frac { 26 } { 3 }", 1.0),
        ("<think>\nAbout 29.7\n</think>\n\n$\\boxed{2\\sqrt{221}}$", r"2 \sqrt { 221 }", 1.0),
        (r"<think></think>\boxed{48^\circ}", "48", 1.0),
        (r"\boxed{6\pi}", r"6 \pi", 0.9),
        (r"<think>It is 18.9</think> \boxed{19}", "18.9", 0.1),
        (r"<think>It is \boxed{3}", "3", 0.0),
        ("<think>Three.</think> Perhaps 3", "3", 0.0),
    ]
    file = write_rows(tmp_path / "a.jsonl", [{"response": response, "answer": gold} for response, gold, _ in cases])
    outcome = _execute(["grade", str(file), "--recipe=qwen3.5-35b-a3b-grpo"])
    assert outcome.data["scores"] == pytest.approx([score for *_, score in cases])
    assert outcome.data["correct"] == 4


def test_a_host_is_compared_with_the_recipe(checked, tmp_path):
    with pytest.raises(InputError, match="looked for `npu-smi` on PATH"):
        checked("qwen3-4b-dapo")
    chips = npu_table(*[(card, "0", "910B3", "OK", IDLE) for card in range(8)])
    install_tool(tmp_path / "tools", "npu-smi", printing(chips))
    with pytest.raises(InputError, match=r"Set pool\.device=910b"):
        checked("qwen3-4b-dapo")
    assert checked("qwen3-4b-dapo", "pool.device=910b") == (1, 8)
    with pytest.raises(InputError, match="needs 16 devices, but this machine has 8"):
        checked("qwen3-30b-a3b-grpo", "pool.device=910b")


def test_experts_are_refused_where_sglang_cannot_update_them(checked):
    with pytest.raises(InputError, match="cannot update the weights of a model with experts"):
        checked("qwen3-30b-a3b-grpo", *REMOTE, "pool.device=910b", "pool.nodes=2")


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["model.precision=float32"], "Set model.precision=bfloat16, or rollout.backend=sglang"),
        (["model.precision=bfloat16", "train.replay_experts=true"], "Remove `train.replay_experts`"),
    ],
)
def test_what_vllm_lacks_on_a_cpu_is_refused_there_alone(checked, overrides, advice):
    assert checked("qwen3.5-35b-a3b-grpo", *REMOTE, *overrides)
    with pytest.raises(InputError, match=advice):
        checked("qwen3.5-35b-a3b-grpo", *REMOTE, "pool.accelerator=cpu", *overrides)


def test_vllm_may_not_sleep_with_its_experts_spread_over_npus(checked):
    spread = "qwen3.5-35b-a3b-grpo", *REMOTE, "rollout.raw.enable_expert_parallel=true"
    with pytest.raises(InputError, match="loses the table of its experts"):
        checked(*spread)
    assert checked(*spread, "pool.accelerator=cuda")


def test_replicas_on_the_trainers_npus_get_their_weights_either_way(checked):
    colocated = "qwen3-30b-a3b-grpo", *REMOTE, "placement.colocate=true"
    assert checked(*colocated) == checked(*colocated, "rollout.sync=disk") == (1, 8)
    assert checked(*colocated, "pool.accelerator=cuda") == (2, 4)


def test_a_local_pool_keeps_the_toolkits_modules_and_no_others(monkeypatch):
    toolkit = "/usr/local/Ascend/ascend-toolkit/latest/python/site-packages"
    monkeypatch.setenv("PYTHONPATH", f"/home/me/packages:{toolkit}:")
    assert inherited_variables(find_accelerator("npu"))["PYTHONPATH"] == toolkit
    assert "PYTHONPATH" not in inherited_variables(find_accelerator("cpu"))
