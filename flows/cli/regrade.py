"""`reprise grade --run`: scores a run's stored responses with a changed reward, and shows which groups change order."""

import asyncio
import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from reprise.artifacts.data.parsing.messages import STARTED
from reprise.artifacts.data.tokens.prompts import Prompt, read_prompts
from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.recipe.load import override_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.report.gaming import traits_followed
from reprise.artifacts.report.text import describe_sample
from reprise.artifacts.store.results import phase_of
from reprise.artifacts.store.workspace import Workspace
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.extraction.thinking import with_opened_thought
from reprise.engines.rewards.grader import Grader, describe_usage
from reprise.flows.cli.experiments import range_of, stored_samples
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import read_recipe

Group = list[dict[str, Any]]
_GROUPS_SHOWN = 5
_KINDS = {
    "reversed": "a response falls below one that it was above",
    "levelled": "responses that differed are now equal",
    "split": "responses that were equal now differ",
}


def regrade(arguments: Namespace) -> Outcome:
    run = Workspace.from_environment().find_result(arguments.run)
    phase, stored = phase_of(run, arguments.phase), stored_samples(run, arguments.phase)
    trained = run.record.recipe.each_phase()[phase.name]
    if trained.rollout.has_episodes:
        raise InputError(
            f"Run {run.id} has episodes, which may grade themselves, and whose last replies are not stored apart. "
            f"Export some with `reprise samples {run.id} --output FILE.jsonl`, and grade that file."
        )
    if arguments.groups < 1:
        raise InputError(f"--groups is {arguments.groups}. Give 1 or more.")
    recipe = _with_the_new_reward(trained, arguments)
    rows = stored.some_groups(arguments.groups, range_of(arguments.steps, "--steps")).to_pylist()
    if not rows or not stored.prompts:
        raise InputError(f"Run {run.id} has no responses of these steps. Its last is {stored.files[-1].step}.")
    groups = [list(group) for _, group in groupby(sorted(rows, key=_place), _place)]
    wanted = {row["row"] for row in rows}
    prompts = {each.row: each for each in read_prompts(stored.prompts) if each.row in wanted}
    try:
        usage = asyncio.run(_grade(recipe, groups, prompts))
    except EngineError as error:  # the reward cannot be loaded
        raise InputError(str(error)) from None
    signs = list(traits_followed([row | {"reward": row["new"].reward} for row in rows], phase.has_labels))
    return _outcome(run.id, groups, signs, usage, recipe.reward.max_failure_share)


def _place(row: dict[str, Any]) -> tuple[int, int]:
    return row["step"], row["group"]


def _with_the_new_reward(trained: Recipe, arguments: Namespace) -> Recipe:
    """By default the run's own reward, with its file as it is now."""
    if other := [each for each in arguments.overrides if not each.startswith("reward")]:
        raise InputError(f"`{other[0]}` is no setting of the reward. Write KEY=VALUE, as in reward.workers=8.")
    named = ["reward={}", f"reward.name={arguments.reward}"] if arguments.reward else []
    base = read_recipe(arguments.recipe, [], Path.cwd()).each_phase().popitem()[1] if arguments.recipe else trained
    return override_recipe(base, [*named, *arguments.overrides], Path.cwd())


async def _grade(recipe: Recipe, groups: Sequence[Group], prompts: dict[int, Prompt]) -> dict[str, float]:
    """Gives each row its `new` grade, and returns what the reward's services were asked."""
    waiting = iter(groups)

    async def work(grader: Grader) -> None:
        for group in waiting:
            submissions = [_submission(row, prompts[row["row"]]) for row in group]
            for row, grade in zip(group, await grader.grade_group(submissions, str(_place(group[0]))), strict=True):
                row["new"] = grade

    async with Grader(recipe.reward, recipe.pool.timeout_seconds) as grader:
        await asyncio.gather(*(work(grader) for _ in range(recipe.reward.at_a_time)))
    return grader.take_usage()


def _submission(row: dict[str, Any], prompt: Prompt) -> Submission:
    """As the sampler makes it for a single turn."""
    response = with_opened_thought(prompt.text.removesuffix(prompt.started), row["response"])
    asked = [each for each in json.loads(prompt.messages) if not each.get(STARTED)]
    conversation = json.dumps([*asked, {"role": "assistant", "content": response}])
    return Submission(response, prompt.answer, prompt.text, prompt.source, prompt.columns, row["cut_off"], conversation)


def change_of_order(old: Sequence[float | None], new: Sequence[float | None]) -> str | None:
    """The strongest of `_KINDS` among the group's pairs. Rewards are compared as stored, in float32."""
    graded = np.array([pair for pair in zip(old, new, strict=True) if None not in pair], np.float32).reshape(-1, 2)
    found = set()
    for one, other in combinations(graded, 2):
        before, after = np.sign(one - other)
        if before != after:
            found.add("split" if not before else "levelled" if not after else "reversed")
    return next((kind for kind in _KINDS if kind in found), None)


def _outcome(run: str, groups: Sequence[Group], signs: list[str], usage: dict[str, float], share: float) -> Outcome:
    rows = [row for group in groups for row in group]
    changed = []
    for group in groups:
        old, new = [row["reward"] for row in group], [row["new"].reward for row in group]
        if kind := change_of_order(old, new):
            place = {name: group[0][name] for name in ("step", "group", "row")}
            changed.append(({**place, "kind": kind, "before": old, "after": new}, group))
    changed.sort(key=lambda each: list(_KINDS).index(each[0]["kind"]))
    errors = [row["new"].error for row in rows if row["new"].error]
    means = [_mean([row["reward"] for row in rows]), _mean([row["new"].reward for row in rows])]
    data = {"run": run, "groups": len(groups), "responses": len(rows), "failed": len(errors), "mean_reward": means}
    data |= {"reordered": [facts for facts, _ in changed], "gaming_signs": signs, **({"usage": usage} if usage else {})}
    kinds = Counter(facts["kind"] for facts, _ in changed)
    lines = [
        f"{len(changed)} of {len(groups)} groups would change their order.",
        *(f"  In {kinds[kind]}, {text}." for kind, text in _KINDS.items() if kinds[kind]),
        "The mean reward was {}, and would be {}.".format(
            *("none" if each is None else f"{each:.4g}" for each in means)
        ),
        *(f"With the new reward: {sign}" for sign in signs),
        *([describe_usage(usage)] if usage else []),
        *(line for _, group in changed[:_GROUPS_SHOWN] for line in _group_lines(group)),
    ]
    problem = f"{len(errors)} of {len(rows)} responses got no reward. The first: {errors[0]}" if errors else ""
    return Outcome(data, "\n".join(lines), problem, int(len(errors) > share * len(rows)))


def _mean(rewards: Sequence[float | None]) -> float | None:
    return fmean(known) if (known := [each for each in rewards if each is not None]) else None


def _group_lines(group: Group) -> Iterator[str]:
    """The responses that gain and lose the most."""
    graded = [row for row in group if None not in (row["reward"], row["new"].reward)]
    graded.sort(key=lambda row: row["new"].reward - row["reward"])
    yield f"\nStep {group[0]['step']}, row {group[0]['row']}"
    for row in (graded[-1], graded[0]):
        new: Grade = row["new"]
        yield f"  {describe_sample(row)}, now {new.reward:.2g}"
