"""The models and recipes on which `plan_accuracy.py` compares the plan with real ranks."""

import random
from collections.abc import Iterator
from typing import Any

Model = tuple[str, dict[str, Any]]
"""A `model_type`, and its config."""


def _sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (layers, hidden, inner, heads, kv_heads), strict=True), vocab_size=vocabulary)


def _experts(count: int, per_token: int, inner: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": inner}


def _linear(key_heads: int, value_heads: int, width: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return heads | {"linear_key_head_dim": width, "linear_value_head_dim": width}


def _seeing(text: dict[str, Any], **more: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "num_position_embeddings": 16}
    tower |= {"out_hidden_size": text["hidden_size"], "patch_size": 4, "deepstack_visual_indexes": [0]}
    return {"text_config": text | {"rope_parameters": rope}, "vision_config": tower, **more}


_TIED, _NORMED = {"tie_word_embeddings": True}, {"norm_topk_prob": True}
_MODELS: dict[str, Model] = {
    "dense": ("qwen3", _sizes(4, 128, 384, 4, 2, 1024) | {"head_dim": 64} | _TIED),
    "wide": ("llama", _sizes(2, 384, 1024, 6, 2, 4096)),
    "wordy": ("qwen2", _sizes(2, 64, 192, 4, 2, 100_000) | _TIED),
    "odd": ("qwen2", _sizes(6, 256, 1024, 4, 2, 27_849)),
    "sparse": ("qwen3_moe", _sizes(4, 128, 128, 4, 2, 1024) | _experts(8, 2, 96) | {"head_dim": 32} | _NORMED),
    "hybrid": ("qwen3_5", _seeing(_sizes(4, 128, 256, 4, 2, 1024) | _linear(2, 4, 32) | {"head_dim": 32})),
    "deep": ("qwen3", _sizes(12, 96, 320, 8, 4, 3000) | {"head_dim": 16}),
    "flat": ("qwen2", _sizes(3, 256, 1280, 4, 4, 12_000) | _TIED),
    "many experts": ("qwen3_moe", _sizes(2, 192, 128, 8, 2, 2000) | _experts(16, 4, 64) | {"head_dim": 32} | _NORMED),
    "mixtral": ("mixtral", _sizes(3, 128, 256, 4, 1, 2000) | {"num_local_experts": 4}),
    "windowed": ("mixtral", _sizes(3, 128, 448, 4, 2, 8000) | {"num_local_experts": 4, "sliding_window": 64}),
    "post-norms": ("glm4", _sizes(4, 128, 384, 4, 2, 1024) | {"head_dim": 32, "pad_token_id": None}),
    "seeing": ("qwen3_vl", _seeing(_sizes(5, 160, 512, 4, 2, 5000) | {"head_dim": 32}, **_TIED)),
    "sparse hybrid": (
        "qwen3_5_moe",
        _seeing(
            _sizes(4, 96, 64, 2, 1, 2000)
            | _linear(1, 2, 64)
            | _experts(8, 2, 48)
            | {"head_dim": 32, "shared_expert_intermediate_size": 48}
        ),
    ),
    "SmolLM2-135M": ("llama", _sizes(30, 576, 1536, 9, 3, 49_152) | _TIED),
}


def _batch(prompts: int, samples: int, prompt_tokens: int, response_tokens: int, budget: int) -> str:
    return (
        f"rollout.prompts={prompts} rollout.samples={samples} data.max_prompt_tokens={prompt_tokens} "
        f"rollout.max_new_tokens={response_tokens} train.micro_batch_tokens={budget}"
    )


FSDP, HALF, KL = "train.backend=fsdp", "model.precision=bfloat16", "algorithm.kl.coefficient=0.1"
FULL, SELECTIVE, BY = "train.recompute=full", "train.recompute=selective", "train.parallel."
_UNSHARED = "train.share_prompts=false"
SHORT, USUAL, LONG = _batch(4, 2, 17, 24, 64), _batch(4, 4, 65, 112, 512), _batch(2, 2, 65, 448, 256)

_FIXED = [
    ("dense", USUAL),
    ("dense", f"{USUAL} {HALF} {BY}tensor=2"),
    ("dense", f"{USUAL} {FULL} {BY}pipeline=2"),
    ("dense", f"{LONG} {SELECTIVE} {BY}context=2"),
    ("wide", f"{SHORT} {HALF} {KL} {BY}data=2"),
    ("wordy", _batch(2, 4, 65, 192, 832)),
    ("sparse", f"{USUAL} {BY}expert=2"),
    ("sparse", f"{USUAL} {HALF} {BY}tensor=2"),
    ("dense", f"{USUAL} {KL} placement.reference.devices=1"),
    ("post-norms", USUAL),
    ("dense", f"{FSDP} {USUAL} {HALF}"),
    ("dense", f"{FSDP} {USUAL} {FULL} {BY}data=2"),
    ("dense", f"{FSDP} {USUAL} train.lora.rank=8"),
    ("wide", f"{FSDP} {SHORT}"),
    ("wide", f"{FSDP} {SHORT} {HALF} {BY}data=2"),
    ("wordy", f"{FSDP} {SHORT} {BY}data=2"),
    ("odd", f"{FSDP} {_batch(2, 4, 51, 145, 98)} {SELECTIVE} {BY}context=2 {BY}data=2"),
    ("sparse", f"{FSDP} {USUAL} {BY}expert=2"),
    ("hybrid", f"{FSDP} {_batch(2, 2, 65, 192, 512)}"),
    ("hybrid", f"{FSDP} {_batch(2, 4, 28, 42, 35)} {BY}context=2"),
    ("deep", f"{_batch(8, 3, 41, 120, 400)} {BY}pipeline=3"),
    ("deep", f"{_batch(2, 2, 129, 640, 384)} {HALF} {FULL} {BY}tensor=2 {BY}context=2"),
    ("flat", f"{_batch(4, 2, 33, 112, 256)} {KL} train.offload_optimizer=true {BY}data=2"),
    ("flat", f"{_batch(2, 4, 97, 72, 336)} {SELECTIVE} {_UNSHARED} algorithm.entropy_bonus=0.01"),
    ("many experts", f"{_batch(4, 4, 33, 152, 640)} {HALF} {BY}tensor=2 {BY}expert=4"),
    ("SmolLM2-135M", _batch(2, 2, 33, 48, 128)),
    ("deep", f"{FSDP} {_batch(2, 2, 129, 640, 384)} {SELECTIVE} {BY}context=2"),
    ("flat", f"{FSDP} {_batch(3, 2, 33, 112, 256)} train.offload_weights=true {BY}data=3"),
    ("flat", f"{FSDP} {_batch(4, 2, 33, 112, 256)} {KL} placement.reference.devices=2"),
    ("mixtral", f"{FSDP} {_batch(4, 4, 33, 152, 640)} {FULL} {KL} {BY}data=2"),
    ("windowed", f"{FSDP} {_batch(1, 2, 65, 320, 2048)}"),
    ("seeing", f"{FSDP} {_batch(2, 4, 49, 100, 448)} {HALF} train.lora.rank=16 train.lora.targets=[q_proj,v_proj]"),
    ("sparse hybrid", f"{FSDP} {_batch(2, 4, 41, 152, 384)} {HALF} {FULL} {BY}expert=2"),
    ("SmolLM2-135M", f"{FSDP} {_batch(2, 2, 33, 48, 128)} {BY}data=2"),
]


def fixed() -> list[tuple[Model, str]]:
    """These were at hand while the formulas were written, so they cannot show how well those generalise."""
    return [(_MODELS[name], overrides) for name, overrides in _FIXED]


def drawn(seed: int, count: int) -> Iterator[tuple[Model, str]]:
    """Nobody has picked these. The back ends take turns."""
    source = random.Random(seed)
    for number in range(count):
        kinds = ["llama", "qwen2", "qwen3", "qwen3_moe"]
        kinds += ["mixtral", "qwen3_vl", "qwen3_5", "qwen3_5_moe"] * (on_fsdp := bool(number % 2))
        kind, in_half = source.choice(kinds), source.random() < 0.4
        config = _drawn_config(source, kind, small=in_half)  # many processors are slow in bfloat16
        yield (kind, config), " ".join([*[FSDP] * on_fsdp, *[HALF] * in_half, *_drawn_settings(source, kind, on_fsdp)])


def _drawn_config(source: random.Random, kind: str, small: bool) -> dict[str, Any]:
    pick, is_hybrid = source.choice, kind.startswith("qwen3_5")
    layers, hidden = 4 if is_hybrid else pick([2, 4, 6]), pick([64, 128] if small else [128, 192, 256, 384])
    vocabulary = source.randint(1000, 4000 if small else 30_000)
    config = _sizes(layers, hidden, hidden * pick([2, 3, 4]), pick([4, 8]), pick([2, 4]), vocabulary)
    config |= {"head_dim": pick([32, 64])} if kind.startswith("qwen3") else {}
    config |= {"num_local_experts": pick([4, 8])} if kind == "mixtral" else {}
    config |= _experts(pick([4, 8, 16]), pick([2, 4]), pick([32, 64, 128])) | _NORMED if "moe" in kind else {}
    config |= _linear(pick([1, 2]), pick([2, 4]), pick([32, 64])) if is_hybrid else {}
    config |= {"shared_expert_intermediate_size": pick([32, 96])} if kind == "qwen3_5_moe" else {}
    tied = {"tie_word_embeddings": pick([True, False]) and kind != "qwen3_moe"}
    return _seeing(config, **tied) if is_hybrid or kind == "qwen3_vl" else config | tied


def _drawn_settings(source: random.Random, kind: str, on_fsdp: bool) -> list[str]:
    pick, has_experts = source.choice, kind == "mixtral" or "moe" in kind
    degrees = ["data", "context", *["expert"] * has_experts, *["tensor", "pipeline"] * (not on_fsdp)]
    settings = [f"{BY}{name}=2" for name in source.sample(degrees, pick([0, 1, 1, 2]))]
    offloads = ["train.offload_optimizer=true", *["train.offload_weights=true", "train.lora.rank=8"] * on_fsdp]
    for options in ([FULL, SELECTIVE], [KL], offloads, [_UNSHARED]):
        settings += [pick(options)] * (source.random() < 0.4)
    samples, prompt, response = pick([2, 4]), source.randint(16, 96), source.randint(32, 160)
    # The plan is for a pass at the token budget, so the budget is what some of a prompt's responses fill.
    in_a_row = pick([1, 2, samples])
    tokens = (prompt - 1) * (in_a_row if _UNSHARED in settings or "qwen3_5" in kind else 1) + in_a_row * response
    return [*settings, _batch(2, samples, prompt, response, -(-tokens // (1 + (f"{BY}context=2" in settings))))]
