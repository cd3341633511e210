"""What one device of a generator replica holds, and what a weight sync holds on each side."""

import math
from collections import Counter

from reprise.engines.inference.flags import is_on, raw_value
from reprise.engines.inference.vllm.cache import BLOCK_TOKENS
from reprise.engines.planning.footprint import FLOAT, Footprint, Moment
from reprise.engines.planning.job import Job
from reprise.engines.trainers.base import BUCKET_BYTES


# JOINED: What a weight sync holds beside the model, on each side.
def receiving(job: Job) -> int:
    return _bucket(job) if job.sync == "broadcast" else 0


def sending(job: Job) -> float:
    """On rank 0: the tensor that is put together from the ranks' pieces, and the rest of its bucket."""
    if not job.sync:
        return 0
    train, largest = job.recipe.train, job.width * largest_tensor(job)
    if job.is_megatron:
        pieces = largest * (1 - 1 / train.parallel.tensor)
    elif train.lora.rank:  # an adapter is merged in float32
        pieces = (
            2 * FLOAT * max(rows * columns for each in set(job.model.layers) for rows, columns in each.linears.values())
        )
    elif train.parallel.ranks == 1 and job.width == FLOAT and (job.on_host or not train.offload_weights):
        return 0  # the master weights themselves are sent
    else:
        pieces = largest / train.parallel.ranks * (job.width < FLOAT)
    return pieces + (_bucket(job) if job.sync == "broadcast" else largest)


def largest_tensor(job: Job) -> int:
    """transformers stacks a layer's experts, with the gate and the other half in one tensor."""
    model = job.model.model_config
    stacked = model.experts.count if model.experts and not job.is_megatron else 1
    return max(job.model.table, stacked * 2 * model.intermediate * model.hidden)


def _bucket(job: Job) -> int:
    """A tensor is never cut, so one can be larger than a bucket."""
    return min(job.width * job.model.parameters, max(BUCKET_BYTES, job.width * largest_tensor(job)))


# JOINED: What one device of a generator replica holds.
# The flag for the tokens of one pass, and its default. SGLang's is that on a device of 80 GiB.
_PASS_TOKENS = {"sglang": ("chunked-prefill-size", 8192), "vllm": ("max-num-batched-tokens", 2048)}
# Left to itself, SGLang gives linear attention's states this much for each byte of keys and values.
_SGLANG_STATES_RATIO = 0.9
_FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")


def generator_footprint(job: Job, ranks: int) -> Footprint:
    param_count, model, rollout, width = job.model, job.model.model_config, job.recipe.rollout, job.width
    # With data-parallel attention, each group of ranks has all of attention, and a whole cache.
    attending = max(1, ranks // math.ceil(_setting(job, "dp-size") or 1))
    weights = width * _parameters(job, ranks, attending)
    flag, default = _PASS_TOKENS[rollout.backend]
    tokens = min(rollout.cache_tokens, _setting(job, flag) or default)
    chosen = model.experts.per_token if model.experts else 1
    of_a_token = (3 + chosen) * model.hidden + 3 * (chosen * model.intermediate + model.shared_intermediate) / ranks
    generating: Moment = {
        "activations": tokens * of_a_token * width,
        # The logits, their probabilities and their logarithms.
        "logits": _answers(job) * model.vocabulary * 3 * FLOAT,
        # On a host, SGLang's products use a second copy of the weights, which an update drops.
        "buffers": (weights - width * (not param_count.tied) * param_count.table / ranks)
        * (job.on_host and _is_sglang(job)),
    }
    return Footprint({"weights": weights, **_caches(job, attending)}, [generating, {"sync": receiving(job)}])


def static_share(job: Job) -> float | None:
    """Of a device, the most that SGLang gives the weights and the caches, where a setting says so."""
    return None if job.on_host else _setting(job, "mem-fraction-static")


def fewest_ranks(job: Job) -> int:
    """A replica's size is a multiple of this, since SGLang divides its ranks as `rollout.raw` says."""
    return math.lcm(*(math.ceil(_setting(job, name) or 1) for name in ("dp-size", "ep-size")))


def _parameters(job: Job, ranks: int, attending: int) -> float:
    # With more ranks than key-value heads, each has a copy of one.
    parts = dict.fromkeys(("k_proj", "v_proj"), min(attending, job.model.model_config.kv_heads))
    parts |= dict.fromkeys(_FEED_FORWARD, ranks)
    total = job.model.outside_layers / ranks
    for layer, count in Counter(job.model.layers).items():
        linears = sum(math.prod(shape) / parts.get(name, attending) for name, shape in layer.linears.items())
        total += count * (linears + layer.experts / ranks + layer.rest)
    return total


def _caches(job: Job, ranks: int) -> Moment:
    model, tokens = job.model.model_config, job.recipe.rollout.cache_tokens
    stateful = model.linear.layers if model.linear else 0
    # Both are of one layer.
    of_a_token, state = 2 * max(1, model.kv_heads // ranks) * model.head_dim * job.width, _state_bytes(job) / ranks
    slots = _answers(job) + 1
    if not _is_sglang(job):
        # All layers take blocks of one size, which grows until one holds a state. One block is kept empty.
        block = BLOCK_TOKENS * max(1, math.ceil(state / of_a_token / BLOCK_TOKENS))
        # An answer's own state, and the one that it leaves in the prefix cache.
        copies = 2 - (str(raw_value(job.recipe.rollout.raw, "enable-prefix-caching")).lower() == "false")
        tokens, state = (math.ceil(tokens / block) + 1) * block, copies * block * of_a_token
    keys_and_values, states = (model.layers - stateful) * tokens * of_a_token, stateful * slots * state
    if fixed := _setting(job, "max-mamba-cache-size"):
        states = stateful * fixed * state
    elif stateful and _is_sglang(job) and not is_on(job.recipe.rollout.raw, "disable-radix-cache"):
        states = max(states, _SGLANG_STATES_RATIO * keys_and_values)
    return {"kv_cache": keys_and_values, "states": states}


def _state_bytes(job: Job) -> int:
    """Of one answer in one layer: each head's matrix, and the last inputs of the convolution."""
    if not (linear := job.model.model_config.linear):
        return 0
    values = linear.value_heads * linear.value_dim
    inputs = (job.model.convolution - 1) * (2 * linear.key_heads * linear.key_dim + values)
    return values * linear.key_dim * FLOAT + inputs * job.width


def _answers(job: Job) -> int:
    return max(job.recipe.rollout.concurrency, job.recipe.rollout.samples)


def _is_sglang(job: Job) -> bool:
    return job.recipe.rollout.backend == "sglang"


def _setting(job: Job, name: str) -> float | None:
    """A value that the engine would not take is left for the check of `rollout.raw` to refuse."""
    flags = job.accelerator.sglang_flags(releases_memory=False) if _is_sglang(job) else []
    defaults = dict(flag[2:].partition("=")[::2] for flag in flags)
    try:
        value = float(str(raw_value(job.recipe.rollout.raw, name) or defaults.get(name)))
    except ValueError:
        return None
    return value if 0 < value < 2**31 else None
