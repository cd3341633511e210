"""What a plan means for the user, in words."""

from collections.abc import Iterator

from reprise.artifacts.errors import InputError
from reprise.engines.planning.generator import free_cache_tokens
from reprise.engines.planning.job import Change, Job, as_overrides
from reprise.engines.planning.plan import MARGIN, Plan
from reprise.engines.planning.search import smallest_change
from reprise.engines.trainers.memory.footprint import GIB

CAVEAT = "The estimate is checked against tensor memory on a CPU. It is not calibrated on devices."
_WAYS_ROUND = "If there is more memory, give it as `pool.memory_gib`. To run all the same, set pool.memory_check=warn."


def verdict(plan: Plan) -> str:
    if plan.fits is None:
        return "Whether it fits is not known. Give the memory's size as `pool.memory_gib`."
    if not plan.fits:
        return f"It does not fit. The fullest is {plan.fullest}."
    return f"It fits, but near the limit. The fullest is {plan.fullest}." if is_tight(plan) else "It fits."


def reservations(plan: Plan) -> Iterator[str]:
    """What the verdict leaves out."""
    job, host = plan.job, plan.host_load
    if job.memory and not job.cache_tokens:
        tokens = free_cache_tokens(job, min(job.recipe.rollout.tensor))
        yield (
            f"The KV cache is counted with one response, and takes free memory: about {tokens:,} tokens, "
            f"or {tokens // job.longest_response} of the longest responses at once."
        )
    if host and not host.room:
        yield f"Each host also needs up to {host.needed / GIB:.0f} GiB of its own memory, whose size is not known."
    if not job.on_host and plan.devices.per_node > job.per_host:
        yield f"A node has {plan.devices.per_node} devices, and a usual host {job.per_host}. Raise `pool.nodes`."


def short_of_host_memory(job: Job, gib: float) -> str | None:
    """For a local pool, whose host has that much."""
    if (load := Plan(job).host_load) and load.needed > gib * GIB:
        return f"Offloading needs about {load.needed / GIB:.0f} GiB of this host's memory, which has {gib:.0f}."
    return None


def is_tight(plan: Plan) -> bool:
    return plan.fullest.share > 1 - MARGIN


def is_hopeless(plan: Plan) -> bool:
    return plan.fullest.share > 1 + MARGIN


def advice(job: Job, change: Change | None) -> str:
    if change is None:
        shorter = "a lower `data.max_response_tokens`" if job.is_supervised else "shorter responses"
        return f"No setting or layout makes it fit. Use more memory, a smaller model or {shorter}."
    changed = Plan(job.changed(change))
    more = changed.devices.in_use - Plan(job).devices.in_use
    cost = ", though near the limit" * is_tight(changed)
    cost += f", with {more} more device{'s' * (more > 1)}" * (more > 0)
    if "rollout.cache_tokens" in change:
        responses = change["rollout.cache_tokens"] // job.longest_response
        cost += f", with a cache for {responses} of the longest responses at once"
    cost += ", by training adapters alone" * ("train.lora.rank" in change)
    return f"The smallest change that makes it fit{cost}: {' '.join(as_overrides(change, job.phase))}"


def require_memory(job: Job) -> str | None:
    """Refuses a job that clearly cannot fit, and gives a warning for one that may not."""
    if not is_tight(plan := Plan(job)):
        return None
    subject = "The job's memory" if job.phase is None else f"The memory of `phases.{job.phase}`"
    problem = f"{subject} was estimated. {verdict(plan)} {CAVEAT}"
    if plan.fits:
        return problem
    remedy = advice(job, smallest_change(job))
    if is_hopeless(plan) and job.recipe.pool.memory_check == "refuse":
        raise InputError(f"{problem}\n{_WAYS_ROUND}\n{remedy}")
    return f"{problem} {remedy}"
