"""What a plan means for the user, in words."""

from reprise.artifacts.errors import InputError
from reprise.engines.planning.job import Change, Job, as_overrides
from reprise.engines.planning.plan import MARGIN, Plan
from reprise.engines.planning.remedy import smallest_change

CAVEAT = "The estimate is checked against tensor memory on a CPU. It is not calibrated on devices."
_WAYS_ROUND = "If there is more memory, give it as `pool.memory_gib`. To run all the same, set pool.memory_check=warn."


def verdict(plan: Plan) -> str:
    if plan.fits is None:
        return "Whether it fits is not known. Give the memory's size as `pool.memory_gib`."
    if not plan.fits:
        return f"It does not fit. The fullest is {plan.fullest}."
    return f"It fits, but near the limit. The fullest is {plan.fullest}." if is_tight(plan) else "It fits."


def is_tight(plan: Plan) -> bool:
    return plan.fullest.share > 1 - MARGIN


def is_hopeless(plan: Plan) -> bool:
    return plan.fullest.share > 1 + MARGIN


def advice(job: Job, change: Change | None) -> str:
    if change is None:
        return "No setting or layout makes it fit. Use more memory, a smaller model or shorter answers."
    changed = Plan(job.changed(change))
    more = changed.devices.in_use - Plan(job).devices.in_use
    cost = ", though near the limit" * is_tight(changed)
    cost += f", with {more} more device{'s' * (more > 1)}" * (more > 0)
    cost += ", by training adapters alone" * ("train.lora.rank" in change)
    return f"The smallest change that makes it fit{cost}: {' '.join(as_overrides(change))}"


def require_memory(job: Job) -> str | None:
    """Refuses a job that clearly cannot fit, and gives a warning for one that may not."""
    if not is_tight(plan := Plan(job)):
        return None
    problem = f"The job's memory was estimated. {verdict(plan)} {CAVEAT}"
    if plan.fits:
        return problem
    remedy = advice(job, smallest_change(job))
    if is_hopeless(plan) and job.recipe.pool.memory_check == "refuse":
        raise InputError(f"{problem}\n{_WAYS_ROUND}\n{remedy}")
    return f"{problem} {remedy}"
