"""Tries a reward on the user's rows, with responses that no tiny model would give: the right answer, and none at all.

It runs in the engine environment. The arguments are the recipe's `reward` as JSON, the seconds that it may take to
load, and each set's name and file of prompts. The last line of output is the result, or the problem.
"""

import asyncio
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from reprise.artifacts.data.parsing.code_tests import reference_solution
from reprise.artifacts.data.parsing.columns import BrokenRow
from reprise.artifacts.data.tokens.prompts import Prompt, read_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.problems import score_of
from reprise.artifacts.formats.rehearsals import RewardCheck
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.extraction.thinking import closing_of, with_opened_thought
from reprise.engines.rewards.grader import Grader
from reprise.engines.rewards.registry import needs_gold
from reprise.engines.system.concurrency import together

_UNFINISHED, _MADE_UP = "Let me see. First, we need to", "I do not know."


def _submissions(prompt: Prompt, reward: Reward) -> dict[str, Submission]:
    """By how an error describes each. The right ones come first."""
    opening = with_opened_thought(prompt.text, "")
    thought = f"{closing_of(opening)}\n\n" if opening else ""
    own = prompt.answer
    if needs_gold(reward, prompt.source) == "tests":
        with suppress(BrokenRow):
            own = reference_solution(json.loads(prompt.answer), json.loads(prompt.columns))
    right = {
        "the row's own answer": thought + own,
        "the row's own answer in a box": f"{thought}The answer is \\boxed{{{own}}}.",
    }
    responses = {
        **(right if prompt.answer else {"a made-up response": thought + _MADE_UP}),
        "an empty response": "",
        "a response that was cut off": _UNFINISHED,
    }
    known = Submission("", prompt.answer, prompt.text, prompt.source, prompt.columns)
    return {
        kind: known._replace(response=with_opened_thought(prompt.text, response), cut_off=response == _UNFINISHED)
        for kind, response in responses.items()
    }


async def _check(reward: Reward, start_seconds: float, sets: Sequence[tuple[str, Path]]) -> RewardCheck:
    rows = [(name, prompt) for name, file in sets for prompt in read_prompts(file)]
    responses, accepted, errors = 0, 0, []
    async with Grader(reward, start_seconds) as grader:
        for name, prompt in rows:
            submissions = _submissions(prompt, reward)
            grades = await together(map(grader.grade, submissions.values()))
            responses += len(grades)
            # A judge seldom gives full marks.
            accepted += bool(prompt.answer) and any(score_of(each.right, each.credit) > 0.5 for each in grades[:2])
            errors += [
                f"Row {prompt.row + 1} of the {name} set, with {kind}: {grade.error.rstrip('.')}."
                for kind, grade in zip(submissions, grades, strict=True)
                if grade.error
            ]
            # A reward that hangs would take its whole time limit for each of the others.
            if len(errors) > reward.max_failure_share * len(rows) * len(grades):
                raise EngineError(
                    f"{len(errors)} of {responses} test responses got no reward, which is more than "
                    f"`reward.max_failure_share` allows. {errors[0]} Fix the reward or the data."
                )
    without_gold = sum(not prompt.answer for _, prompt in rows)
    return RewardCheck(
        rows=len(rows), answers=responses, rows_accepted=accepted, rows_without_gold=without_gold, errors=tuple(errors)
    )


if __name__ == "__main__":
    settings, seconds, *words = sys.argv[1:]
    files = list(zip(words[::2], map(Path, words[1::2]), strict=True))  # a validation set may have another's name
    try:
        print(asyncio.run(_check(Reward.model_validate_json(settings), float(seconds), files)).model_dump_json())
    except EngineError as error:
        sys.exit(str(error))
