"""Samples, scores and verdicts as text: for the terminal, Prefect's pages, the report and MLflow."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from reprise.artifacts.formats.outputs import (
    Confusion,
    FinishedGain,
    Inputs,
    LabelScore,
    Measures,
    PhaseScore,
    SetScore,
    Usage,
    Verdict,
)
from reprise.artifacts.formats.sweeps import Sweep
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT
from reprise.artifacts.redaction import without_secrets

_LONGEST, _LONGEST_IN_A_PAGE = 160, 3000
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def shortened(text: str) -> str:
    """Secrets go first, since half of one would not be recognised."""
    text, half = without_secrets(text), _LONGEST_IN_A_PAGE // 2
    return text if len(text) <= _LONGEST_IN_A_PAGE else f"{text[:half]} […] {text[-half:]}"


def printable(text: str) -> str:
    """With its control characters written out, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def describe_sample(sample: Mapping[str, Any]) -> str:
    """A stored sample as one line of a log."""
    outcome = "no reward" if sample["reward"] is None else f"reward {sample['reward']:.2g}"
    return (
        f"prompt {_ending(sample['prompt'])}, response {_both_ends(sample['response'])}"
        f"{' (cut off)' * sample['cut_off']}, gold {_both_ends(sample['answer'])}, {outcome}"
    )


def describe_example(prompt: str, response: str) -> str:
    return f"an example: prompt {_ending(prompt)}, response to learn {_both_ends(response)}"


def _ending(text: str) -> str:
    """Only the end, since all prompts start alike. `repr` keeps control characters from the terminal."""
    return repr(text if len(text) <= _LONGEST else f"…{text[-_LONGEST:]}")


def _both_ends(text: str) -> str:
    return repr(text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}")


def score_rows(score: SetScore) -> list[dict[str, str]]:
    """One for each measure. They have `before` and `gain` only if there is a starting model to compare with."""
    rows = []
    title = "mean score" if score.metric != "accuracy" else "accuracy" if score.samples == 1 else f"avg@{score.samples}"
    has_failures = any(each and each.failed for each in (score, score.starting_model))
    before = _figures(score.starting_model, title, has_failures) if score.starting_model else None
    for measure, figure in _figures(score, title, has_failures).items():
        earlier = {"before": before.get(measure, "")} if before else {}
        rows.append({"set": f"{score.name}, {score.rows} rows", "measure": measure, **earlier, "score": figure})
    if score.baseline is not None:
        gain = _gain(score.accuracy - score.baseline, score)
        rows = [row | {"gain": "" if number else gain} for number, row in enumerate(rows)]
    if part := score.both_finished:
        measure = f"where both finished ({part.share:.0%})"
        rows.append(rows[0] | {"measure": measure, "before": "", "score": "", "gain": _gain(part.gain, part)})
    return rows


def phase_row(score: PhaseScore) -> dict[str, str]:
    return {
        "phase": score.phase,
        "set": score.set,
        "before": f"{score.before:.1%}",
        "after": f"{score.accuracy:.1%}",
        "paired gain": _gain(score.accuracy - score.before, score),
        "cut off": f"{score.cut_off:.1%}",
    }


def usage_rows(usage: Mapping[str, Usage]) -> list[dict[str, str]]:
    """One for each stage, and their total."""
    return [
        {
            "stage": stage,
            "device-hours": f"{each.device_hours:.3f}",
            "tokens generated": f"{each.generated_tokens:,}",
            "tokens trained": f"{each.trained_tokens:,}",
            **({"cost": f"{each.cost or 0:,.2f}"} if any(own.cost is not None for own in usage.values()) else {}),
        }
        for stage, each in [*usage.items(), *[("total", sum(usage.values(), Usage()))] * bool(usage)]
    ]


def trial_rows(sweep: Sweep) -> list[dict[str, str]]:
    """The best first. A loss is shown as its negative, so that higher is always better."""
    numbered = sorted(enumerate(sweep.trials, 1), key=lambda each: (each[1].score is None, -(each[1].score or 0)))
    return [
        {
            "trial": f"{number}{' (winner)' * (sweep.winner in trial.runs)}",
            **trial.values,
            "state": trial.state,
            "validation": "" if trial.score is None else f"{trial.score:.4g}",
            **({"by seed": " ".join(f"{each:.4g}" for each in trial.scores)} if len(sweep.plan.seeds) > 1 else {}),
            "runs": " ".join(trial.runs),
        }
        for number, trial in numbered
    ]


def label_row(score: LabelScore, is_compared: bool) -> dict[str, str]:
    before = {"before": "" if score.baseline is None else f"{score.baseline:.1%}"} if is_compared else {}
    after = {"after" if is_compared else "accuracy": f"{score.accuracy:.1%}"}
    return {"label": score.label, "rows": str(score.rows), **before, **after}


def confusion_row(confusion: Confusion) -> dict[str, str]:
    taken_for = confusion.taken_for or "(no label, or several)"
    return {"label": confusion.label, "taken for": taken_for, "responses": str(confusion.responses)}


def _gain(gain: float, interval: SetScore | PhaseScore | FinishedGain) -> str:
    return f"{gain:+.1%} ({interval.low:+.1%} to {interval.high:+.1%})"


def _figures(measures: Measures, title: str, has_failures: bool) -> dict[str, str]:
    accuracy = f"{measures.accuracy:.1%} ({measures.accuracy_low:.1%} to {measures.accuracy_high:.1%})"
    shares = {f"pass@{k}": share for k, share in measures.pass_at.items()}
    others = {**shares, "majority": measures.majority, "cut off": measures.cut_off}
    return {
        title: accuracy,
        **{name: f"{share:.1%}" for name, share in others.items() if share is not None},
        **({"failed": str(measures.failed)} if has_failures else {}),
    }


def score_metrics(score: SetScore) -> dict[str, float]:
    """A set's scores as MLflow metrics, whose names cannot have an @."""
    values = _numbers(score) | score.model_dump(include={"rows", "baseline", "low", "high"}, exclude_none=True)
    if score.starting_model:
        values |= {f"starting_model/{name}": value for name, value in _numbers(score.starting_model).items()}
    if score.both_finished:
        values |= {f"both_finished/{name}": value for name, value in score.both_finished}
    # Every set has `score`, since the same reward may give only 0s and 1s in one run, and partial credit in the next.
    renamed = {name.replace("accuracy", "score"): value for name, value in values.items()}
    values = values | renamed if score.metric == "accuracy" else renamed
    return {f"{score.name}/{name}": value for name, value in values.items()}


def _numbers(measures: Measures) -> dict[str, float]:
    plain = measures.model_dump(include=set(Measures.model_fields) - {"pass_at"}, exclude_none=True)
    return plain | {f"pass_at_{k}": share for k, share in measures.pass_at.items()}


def as_text(text: object) -> str:
    """A code span, inside which markdown, HTML and bare addresses mean nothing."""
    flat = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", flat)), default=0))
    return f"{fence} {flat} {fence}"


def plan_markdown(run: str, recipe: Recipe, checked: Sequence[Inputs], devices: int) -> str:
    """The run's plan for Prefect's page. `checked` has the output of each phase's check stage."""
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
        batch = f"{rollout.prompts} prompts with {rollout.samples} responses of up to {rollout.max_new_tokens} tokens"
        staleness = rollout.staleness_under(train)
        roles += f" and {rollout.replicas} generator replica(s), with a staleness of at most {staleness}"
    return {
        "Data": f"{inputs.train.rows} rows of {', '.join(as_text(each.path) for each in recipe.data.sources)}",
        "Training": f"{' or '.join(filter(None, limits))} of {as_text(recipe.algorithm.name)}, each step of {batch}",
        "Roles": roles,
    }


def verdict_markdown(given: Verdict) -> str:
    heading = f"## {'Promoted' if given.promoted else 'Not promoted'}"
    version = f"Version {given.version} of {as_text(given.name)}."
    return "\n".join([heading, "", version, "", *(f"- {as_text(reason)}" for reason in given.reasons)])
