"""`reprise grade`: scores a file's responses with the reward, as training would. It needs no server."""

import asyncio
import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from reprise.artifacts.data.parsing.answers import answer_in
from reprise.artifacts.data.parsing.code_tests import as_gold, tests_in
from reprise.artifacts.data.parsing.columns import (
    KNOWN_NAMES,
    SOLUTION,
    USUAL_NAMES,
    BrokenRow,
    Columns,
    find_columns,
    find_role,
    listed,
    unpacked,
    value_at,
)
from reprise.artifacts.data.parsing.examples import NeedsGold
from reprise.artifacts.data.parsing.messages import roles_in
from reprise.artifacts.data.readers.records import Record, read_records
from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.extraction.thinking import with_opened_thought
from reprise.engines.rewards.grader import Grader, describe_usage
from reprise.engines.rewards.registry import needs_gold, refused_answers
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import read_recipe

# The names that each column may have. The first that a row has counts.
_RESPONSE = ("response", "completion", "solution_str", "output")
_PROMPT, _SOURCE = ("prompt", "question"), ("data_source",)
_PROBLEMS_SHOWN = 5


def grade(arguments: Namespace) -> Outcome:
    if bool(arguments.run) == bool(arguments.file):
        raise InputError("Give either a file of responses, or --run RUN for those that a run has stored.")
    if arguments.run:
        from reprise.flows.cli.regrade import regrade

        return regrade(arguments)
    if arguments.steps or arguments.phase:
        raise InputError("--steps and --phase choose among a run's responses. Give them with --run.")
    recipe = read_recipe(arguments.recipe or "demo", _overrides(arguments), Path.cwd())
    places, submissions, needs_answer = [], [], cache(partial(needs_gold, recipe.reward))
    for record in read_records(arguments.file, KNOWN_NAMES):
        places.append(record.place)
        submissions.append(_submission(record, Path(arguments.file).name.partition(".")[0], needs_answer))
    if not submissions:
        raise InputError(f"{arguments.file} has no rows. Give a file whose rows have a `response` and an `answer`.")
    golds = defaultdict(set)
    for each in submissions:
        golds[each.source].add(each.answer)
    refused = {source: refused_answers(recipe.reward, source, answers) for source, answers in golds.items()}
    try:
        grades, grader = asyncio.run(_grade_all(recipe.reward, recipe.pool.timeout_seconds, submissions))
    except EngineError as error:  # the reward cannot be loaded
        raise InputError(str(error)) from None
    for index, each in enumerate(submissions):
        if each.answer in refused[each.source] and not grades[index].right:
            grades[index] = Grade(None, f"The reward accepts no response for the answer `{each.answer[:40]}`")
    return _outcome(grades, places, recipe.reward.max_failure_share, grader)


def _overrides(arguments: Namespace) -> list[str]:
    """Without `--recipe`, the demo recipe is read with its `reward` section reset."""
    if not arguments.recipe and (other := [each for each in arguments.overrides if not each.startswith("reward")]):
        raise InputError(f"`{other[0]}` is no setting of the reward. Write KEY=VALUE, as in reward.workers=8.")
    reset = ["reward={}"] if arguments.reward or not arguments.recipe else []
    return [*reset, *([f"reward.name={arguments.reward}"] if arguments.reward else []), *arguments.overrides]


def _submission(record: Record, file_name: str, needs_answer: NeedsGold) -> Submission:
    others = dict(record.columns)

    def take(names: Sequence[str]) -> Any:
        keys = {key.strip().lower(): key for key, value in others.items() if value is not None}
        return next((others.pop(keys[name]) for name in names if name in keys), None)

    response = take(_RESPONSE)
    row, asked = dict(others), take(_PROMPT) or ""
    prompt, conversation = _text(asked), _conversation(asked, response)
    if response is None and any(key.strip().lower() in _RESPONSE for key in others):
        response = ""  # an empty cell: the model said nothing
    if isinstance(response, list) and response and isinstance(response[-1], dict):
        response = response[-1].get("content")
    if response is None:
        raise InputError(f"{record.place}: the row has no `response`. Its columns are: {listed([record.columns])}.")
    source = _text(take(_SOURCE) or file_name)
    try:
        answer = _tests(row, record.place) if needs_answer(source) == "tests" else _take_answer(others, record.place)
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
        conversation=json.dumps(conversation, default=str),
    )


def _conversation(prompt: Any, response: Any) -> list[Any]:
    """Empty unless one of the two is a list of messages."""

    def messages(value: Any, role: str) -> list[Any]:
        return unpacked(value) if roles_in(value) else [{"role": role, "content": _text(value)}] if value else []

    is_chat = roles_in(prompt) or roles_in(response)
    return messages(prompt, "user") + messages(response, "assistant") if is_chat else []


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


def _tests(columns: Columns, place: str) -> str:
    gold = next((each for name in USUAL_NAMES["answer"] for each in find_columns([columns], name)), "")
    try:
        return as_gold(tests_in(columns, gold))
    except BrokenRow as problem:
        raise InputError(f"{place}: {problem}. Fix or remove the row.") from None


def _text(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


async def _grade_all(
    reward: Reward, start_seconds: float, submissions: Sequence[Submission]
) -> tuple[list[Grade], Grader]:
    grades: dict[int, Grade] = {}
    waiting = enumerate(submissions)

    async def work(grader: Grader) -> None:
        for index, submission in waiting:
            grades[index] = await grader.grade(submission)

    async with Grader(reward, start_seconds) as grader:
        await asyncio.gather(*(work(grader) for _ in range(reward.at_a_time)))
    return [grades[index] for index in range(len(submissions))], grader


def _outcome(grades: Sequence[Grade], places: Sequence[str], max_failure_share: float, grader: Grader) -> Outcome:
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
    if usage := grader.take_usage():
        data, text = data | {"usage": usage}, f"{text}\n{describe_usage(usage)}"
    problem = "\n".join([f"{len(problems)} of {rows} rows got no reward:", *problems[:_PROBLEMS_SHOWN]])
    return Outcome(data, text, problem if problems else "", int(len(problems) > max_failure_share * rows))
