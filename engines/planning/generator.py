"""Estimates the memory of one device of a generator replica: weights, KV cache and activations."""

import math
from bisect import bisect_right
from collections import Counter

from reprise.engines.inference.base import memory_share
from reprise.engines.inference.flags import raw_value
from reprise.engines.planning.job import Job
from reprise.engines.trainers.memory.footprint import FLOAT, Footprint, Usage

_FEED_FORWARD = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")


def generator_footprint(job: Job, ranks: int) -> Footprint:
    """A cache that takes free memory counts with the least that will do, which is one response."""
    param_count, model, itemsize = job.model, job.model.config, job.itemsize
    cache_tokens = job.cache_tokens or job.longest_response
    # With data-parallel attention, each group of ranks has all of attention, and a whole cache.
    attending = max(1, ranks // math.ceil(_setting(job, "dp-size") or 1))
    weights = itemsize * _parameters(job, ranks, attending)
    flag, default = job.generator.batch_tokens_flag
    tokens = min(job.cache_tokens or full_cache_tokens(job), _setting(job, flag) or default)
    chosen = model.experts.per_token if model.experts else 1
    of_a_token = (3 + chosen) * model.hidden + 3 * (chosen * model.intermediate + model.shared_intermediate) / ranks
    generating: Usage = {
        "activations": tokens * of_a_token * itemsize,
        # The logits, their probabilities and their logarithms.
        "logits": _sequences(job) * model.vocabulary * 3 * FLOAT,
        # On a host, SGLang's products use a second copy of the weights, which an update drops.
        "buffers": (weights - itemsize * (not model.tied) * param_count.embedding / ranks)
        * (job.on_host and job.generator.copies_weights_on_host),
    }
    held: Usage = {"weights": weights, **_caches(job, attending, cache_tokens)}
    return Footprint(held, [generating, {"sync": job.trainer_memory.receiving()}])


def full_cache_tokens(job: Job) -> int:
    """A cache in which no response has to wait."""
    return _sequences(job) * job.longest_response


def free_cache_tokens(job: Job, ranks: int) -> int:
    """What a cache that takes free memory will hold, of `full_cache_tokens`."""

    def held(tokens: int) -> float:
        return sum(generator_footprint(job.changed({"rollout.cache_tokens": tokens}), ranks).held.values())

    return bisect_right(range(1, full_cache_tokens(job) + 1), (static_share(job) or 1) * (job.memory or 0), key=held)


def static_share(job: Job) -> float | None:
    """Of a device, the most that the engine gives the weights and the caches, where a setting says so."""
    if job.on_host:
        return None
    default = None if job.cache_tokens else memory_share(job.colocates and job.trains)
    return _setting(job, job.generator.memory_share_flag) or default


def fewest_ranks(job: Job) -> int:
    """A replica's size is a multiple of this, since SGLang divides its ranks as `rollout.raw` says."""
    return math.lcm(*(math.ceil(_setting(job, name) or 1) for name in ("dp-size", "ep-size")))


def _parameters(job: Job, ranks: int, attending: int) -> float:
    # With more ranks than key-value heads, each has a copy of one.
    parts = dict.fromkeys(("k_proj", "v_proj"), min(attending, job.model.config.kv_heads))
    parts |= dict.fromkeys(_FEED_FORWARD, ranks)
    total = job.model.outside_layers / ranks
    for layer, count in Counter(job.model.layers).items():
        linears = sum(math.prod(shape) / parts.get(name, attending) for name, shape in layer.linears.items())
        total += count * (linears + layer.experts / ranks + layer.rest)
    return total


def _caches(job: Job, ranks: int, tokens: int) -> Usage:
    model = job.model.config
    stateful = model.linear.layers if model.linear else 0
    # Both are of one layer.
    of_a_token, state = 2 * max(1, model.kv_heads // ranks) * model.head_dim * job.itemsize, _state_bytes(job) / ranks
    slots = _sequences(job) + 1
    tokens, state, states_ratio = job.generator.cache_layout(job.recipe.rollout.raw, tokens, of_a_token, state)
    keys_and_values, states = (model.layers - stateful) * tokens * of_a_token, stateful * slots * state
    if fixed := _setting(job, "max-mamba-cache-size"):
        states = stateful * fixed * state
    elif stateful:
        states = max(states, states_ratio * keys_and_values)
    return {"kv_cache": keys_and_values, "states": states}


def _state_bytes(job: Job) -> int:
    """For one sequence in one layer: each head's matrix, and the last inputs of the convolution."""
    if not (linear := job.model.config.linear):
        return 0
    values = linear.value_heads * linear.value_dim
    inputs = (linear.convolution - 1) * (2 * linear.key_heads * linear.key_dim + values)
    return values * linear.key_dim * FLOAT + inputs * job.itemsize


def _sequences(job: Job) -> int:
    """The most that a replica generates at once."""
    return max(job.recipe.rollout.concurrency, job.recipe.rollout.samples)


def _setting(job: Job, name: str) -> float | None:
    """A value that the engine would not take is left for the check of `rollout.raw` to refuse."""
    flags = job.generator.default_flags(job.accelerator)
    defaults = dict(flag[2:].partition("=")[::2] for flag in flags)
    try:
        value = float(str(raw_value(job.recipe.rollout.raw, name) or defaults.get(name)))
    except ValueError:
        return None
    return value if 0 < value < 2**31 else None
