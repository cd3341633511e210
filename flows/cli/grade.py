"""`reprise grade`: scores a file's responses with the reward, as training would. It needs no server."""

import asyncio
import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from reprise.artifacts.data.parsing.answers import answer_in
from reprise.artifacts.data.parsing.columns import (
    KNOWN_NAMES,
    SOLUTION,
    USUAL_NAMES,
    BrokenRow,
    Columns,
    find_columns,
    find_role,
    listed,
    value_at,
)
from reprise.artifacts.data.readers.records import Record, read_records
from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.extraction.thinking import with_opened_thought
from reprise.engines.rewards.grader import Grader
from reprise.engines.rewards.registry import for_source, make_rewards, needs_gold
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import read_recipe

# The names that each column may have. The first that a row has counts.
_RESPONSE = ("response", "completion", "solution_str", "output")
_PROMPT, _SOURCE = ("prompt", "question"), ("data_source",)
_PROBLEMS_SHOWN = 5


def grade(arguments: Namespace) -> Outcome:
    recipe = read_recipe(arguments.recipe or "demo", _overrides(arguments), Path.cwd())
    places, submissions, needs_answer = [], [], cache(partial(needs_gold, recipe.reward))
    for record in read_records(arguments.file, KNOWN_NAMES):
        places.append(record.place)
        submissions.append(_submission(record, Path(arguments.file).name.partition(".")[0], needs_answer))
    if not submissions:
        raise InputError(f"{arguments.file} has no rows. Give a file whose rows have a `response` and an `answer`.")
    rewards = make_rewards(recipe.reward)
    for source in {each.source for each in submissions}:
        for_source(rewards, source)  # refuses a source that no part grades
    try:
        grades = asyncio.run(_grade_all(recipe.reward, recipe.pool.timeout_seconds, submissions))
    except EngineError as error:  # the reward cannot be loaded
        raise InputError(str(error)) from None
    return _outcome(grades, places, recipe.reward.max_failure_share)


def _overrides(arguments: Namespace) -> list[str]:
    """Without `--recipe`, the demo recipe is read with its `reward` section reset."""
    if not arguments.recipe and (other := [each for each in arguments.overrides if not each.startswith("reward")]):
        raise InputError(f"`{other[0]}` is no setting of the reward. Write KEY=VALUE, as in reward.workers=8.")
    reset = ["reward={}"] if arguments.reward or not arguments.recipe else []
    return [*reset, *([f"reward.name={arguments.reward}"] if arguments.reward else []), *arguments.overrides]


def _submission(record: Record, file_name: str, needs_answer: Callable[[str], bool]) -> Submission:
    others = dict(record.columns)

    def take(names: Sequence[str]) -> Any:
        keys = {key.strip().lower(): key for key, value in others.items() if value is not None}
        return next((others.pop(keys[name]) for name in names if name in keys), None)

    response, prompt = take(_RESPONSE), _text(take(_PROMPT) or "")
    if response is None and any(key.strip().lower() in _RESPONSE for key in others):
        response = ""  # an empty cell: the model said nothing
    if isinstance(response, list) and response and isinstance(response[-1], dict):
        response = response[-1].get("content")
    if response is None:
        raise InputError(f"{record.place}: the row has no `response`. Its columns are: {listed([record.columns])}.")
    source = _text(take(_SOURCE) or file_name)
    try:
        answer = _take_answer(others, record.place)
    except InputError:
        if needs_answer(source) or any(find_columns([others], name) for name in USUAL_NAMES["answer"]):
            raise
        answer = ""
    return Submission(
        response=with_opened_thought(prompt, _text(response)),
        answer=answer,
        prompt=prompt,
        source=source,
        cut_off=str(take(("cut_off",))).lower() == "true",
        columns=json.dumps(others, default=str),
    )


def _take_answer(columns: Columns, place: str) -> str:
    """The gold, as training reads it. `answer` wins over `label`, which here may be a verdict on the response."""
    try:
        column = find_role([columns], "answer", next(iter(find_columns([columns], "answer")), None), place)
        answer = answer_in(value_at(columns, column), column, is_solution=column.lower().endswith(SOLUTION))
    except BrokenRow as problem:
        raise InputError(f"{place}: {problem}. Fix or remove the row.") from None
    except InputError as error:
        raise InputError(f"{str(error).partition(' Name the column')[0]} Call its column `answer`.") from None
    columns.pop(column, None)
    return answer


def _text(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


async def _grade_all(reward: Reward, start_seconds: float, submissions: Sequence[Submission]) -> list[Grade]:
    grades: dict[int, Grade] = {}
    waiting = enumerate(submissions)

    async def work(grader: Grader) -> None:
        for index, submission in waiting:
            grades[index] = await grader.grade(submission)

    async with Grader(reward, start_seconds) as grader:
        await asyncio.gather(*(work(grader) for _ in range(reward.workers)))
    return [grades[index] for index in range(len(submissions))]


def _outcome(grades: Sequence[Grade], places: Sequence[str], max_failure_share: float) -> Outcome:
    rows, correct = len(grades), sum(each.right for each in grades)
    problems = [f"{place}: {each.error}" for place, each in zip(places, grades, strict=True) if each.error]
    scores = [each.reward for each in grades if each.reward is not None]
    data = {
        "rows": rows,
        "correct": correct,
        "failed": len(problems),
        "scores": [each.reward for each in grades],
        "right": [each.right for each in grades],
        "final_answers": [each.final_answer for each in grades],
        "problems": problems,
    }
    text = f"{correct} of {rows} right ({correct / rows:.1%})" + (
        f", mean reward {fmean(scores):.4g}" if scores else ""
    )
    problem = "\n".join([f"{len(problems)} of {rows} rows got no reward:", *problems[:_PROBLEMS_SHOWN]])
    return Outcome(data, text, problem if problems else "", int(len(problems) > max_failure_share * rows))
