"""The plan, the scores and the verdict, for Prefect's pages."""

import re
from collections.abc import Sequence

from reprise.artifacts.outputs import Inputs, Verdict
from reprise.artifacts.recipe.schema import NO_STEP_LIMIT, Recipe


def as_text(text: object) -> str:
    """A code span, inside which markdown, HTML and bare addresses mean nothing."""
    flat = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", flat)), default=0))
    return f"{fence} {flat} {fence}"


def plan(run: str, recipe: Recipe, checked: Sequence[Inputs], devices: int) -> str:
    """With what the check of each phase has found."""
    pool, inputs, of_phases = recipe.pool, checked[-1], dict[str, str]()
    for (name, phase), own in zip(recipe.each_phase().items(), checked, strict=True):
        of_phases |= {f"{title} ({name})" if name else title: fact for title, fact in _training(phase, own).items()}
    facts = {
        "Run": as_text(run),
        "Model": as_text(recipe.model.path),
        **of_phases,
        "Evaluation": ", ".join(f"{each.rows} rows of {as_text(each.name)}" for each in inputs.eval),
        "Reward": as_text(recipe.reward.name),
        "Pool": f"{pool.kind}, {devices} {as_text(pool.accelerator)} device(s) on {pool.nodes} node(s)",
        "Registered as": as_text(recipe.registered_name),
    }
    lines = [f"- **{name}:** {fact}" for name, fact in facts.items()]
    return "\n".join(["## Plan", "", *lines, *(f"- **Warning:** {as_text(each)}" for each in inputs.warnings)])


def _training(recipe: Recipe, inputs: Inputs) -> dict[str, str]:
    rollout, train, steps = recipe.rollout, recipe.train, recipe.steps_for(inputs.train.rows)
    limits = [
        f"{steps} steps" * (steps != NO_STEP_LIMIT),
        f"{train.max_minutes:g} minutes" if train.max_minutes else "",
    ]
    batch, roles = f"{train.batch_size} rows", f"{train.parallel.ranks} trainer rank(s)"
    if not recipe.algorithm.is_supervised:
        batch = f"{rollout.prompts} prompts with {rollout.samples} answers of up to {rollout.max_new_tokens} tokens"
        roles += f" and {rollout.replicas} generator replica(s), with a staleness of at most {rollout.max_staleness}"
    return {
        "Data": f"{inputs.train.rows} rows of {', '.join(as_text(each.path) for each in recipe.data.sources)}",
        "Training": f"{' or '.join(filter(None, limits))} of {as_text(recipe.algorithm.name)}, each step of {batch}",
        "Roles": roles,
    }


def verdict(given: Verdict) -> str:
    heading = f"## {'Promoted' if given.promoted else 'Not promoted'}"
    version = f"Version {given.version} of {as_text(given.name)}."
    return "\n".join([heading, "", version, "", *(f"- {as_text(reason)}" for reason in given.reasons)])
