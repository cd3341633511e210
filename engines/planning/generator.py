"""What one device of a generator replica holds."""

from reprise.engines.generators.raw import raw_value
from reprise.engines.planning.footprint import FLOAT, Footprint, Moment
from reprise.engines.planning.job import Job
from reprise.engines.planning.sync import receiving

# The engines choose this by the device. It is what both take on one of 80 GiB.
_PREFILL_TOKENS = 8192


def generator_footprint(job: Job, ranks: int) -> Footprint:
    census, model, rollout, width = job.model, job.model.outline, job.recipe.rollout, job.width
    weights = (
        width * (census.outside_layers + sum(each.size + (ranks - 1) * each.rest for each in census.layers)) / ranks
    )
    # With more ranks than key-value heads, each has a copy of one.
    key_width = max(1, model.kv_heads // ranks) * model.head_dim
    attending = [layer for layer in census.layers if not layer.has_state]
    weights += width * len(attending) * 2 * model.hidden * (key_width - model.kv_heads * model.head_dim / ranks)
    answers = max(rollout.concurrency, rollout.samples)
    held: Moment = {
        "weights": weights,
        "kv_cache": rollout.cache_tokens * len(attending) * 2 * key_width * width,
        "states": (_sglang_setting(job, "max-mamba-cache-size") or answers + 1) * _state_bytes(job) / ranks,
    }

    tokens = min(rollout.cache_tokens, _sglang_setting(job, "chunked-prefill-size") or _PREFILL_TOKENS)
    chosen = model.experts.per_token if model.experts else 1
    of_a_token = (3 + chosen) * model.hidden + 3 * (chosen * model.intermediate + model.shared_intermediate) / ranks
    generating: Moment = {
        "activations": tokens * of_a_token * width,
        # The logits, their probabilities and their logarithms.
        "logits": answers * model.vocabulary * 3 * FLOAT,
        # On a host, SGLang's products use a second copy of the weights, which an update drops.
        "buffers": (weights - width * (not census.tied) * census.table / ranks) * (job.on_host and _is_sglang(job)),
    }
    return Footprint(held, [generating, {"sync": receiving(job)}])


def static_share(job: Job) -> float | None:
    """Of a device, the most that SGLang gives the weights and the caches, where a setting says so."""
    return None if job.on_host else _sglang_setting(job, "mem-fraction-static")


def _state_bytes(job: Job) -> int:
    """Of one answer: each head's matrix, and the last inputs of the convolution."""
    if not (linear := job.model.outline.linear):
        return 0
    values = linear.value_heads * linear.value_dim
    inputs = (job.model.convolution - 1) * (2 * linear.key_heads * linear.key_dim + values)
    return linear.layers * (values * linear.key_dim * FLOAT + inputs * job.width)


def _is_sglang(job: Job) -> bool:
    return job.recipe.rollout.backend == "sglang"


def _sglang_setting(job: Job, name: str) -> float | None:
    """A value that SGLang would not take is left for the check of `rollout.raw` to refuse."""
    defaults = dict(flag[2:].partition("=")[::2] for flag in job.accelerator.sglang_flags(releases_memory=False))
    try:
        value = float(str(raw_value(job.recipe.rollout.raw, name) or defaults.get(name)))
    except ValueError:
        return None
    return value if _is_sglang(job) and 0 < value < 2**31 else None
