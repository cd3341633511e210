"""Rewards of a user's, in real worker processes."""

import asyncio

import pytest

from reprise.artifacts.errors import EngineError
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.grader import Failures, Grader
from tests.watching import descendants, eventually

SOURCE = """
import asyncio, os, re, subprocess, sys, numpy

def evaluates(response, answer):
    print("noise", sys.stdin.read())
    return eval(response)

async def waits(response, answer):
    await asyncio.sleep(0)
    return len(response)
"""


def grades(folder, function, *responses, source=SOURCE):
    (folder / "mine.py").write_text(source)
    return grades_by(Reward(name=f"{folder}/mine.py:{function}", timeout_seconds=2), *responses)


def grades_by(reward, *responses, answer=""):
    async def grade_all():
        async with Grader(reward, 60) as grader:
            return await asyncio.gather(*(grader.grade(Submission(response, answer)) for response in responses))

    before = set(descendants())
    try:
        return asyncio.run(grade_all())
    finally:
        eventually(lambda: set(descendants()) <= before, seconds=10)


@pytest.mark.integration
def test_each_fault_is_an_error_of_its_own_response_and_never_a_zero(tmp_path):
    faults = {
        "1 / 0": "raised ZeroDivisionError",
        "re.match('(a+)+$', 'a' * 99 + 'b')": "took more than 2 s",
        "subprocess.run(['sleep', '600'])": "took more than 2 s",
        "os._exit(1)": "process died",
        "sys.exit(1)": "process died",
        "None": "returned None",
        "'1'": "returned '1'",
        "float('nan')": "returned nan",
        "{'acc': 1}": "a mapping with one as `score`",
        "{'score': 1, 'acc': 'no'}": "must be true or false",
        "10 ** 400": "not a finite number",
        "{}['https://me:hunter2@host']": "raised KeyError",
    }
    sound = {"0": 0, "True": 1, "-0.5": -0.5, "numpy.float32(2)": 2, "numpy.bool_(1)": 1}
    results = grades(tmp_path, "evaluates", *faults, *sound)
    assert results[len(faults) :] == [Grade(reward, right=reward >= 1, credit=reward) for reward in sound.values()]
    for result, message in zip(results, faults.values(), strict=False):
        assert (result.reward, message in result.error, "hunter2" in result.error) == (None, True, False), result


@pytest.mark.integration
def test_mathematics_that_never_ends_costs_its_own_response_only():
    answers = [r"\sum_{n=1}^{10^{9}} n^n", "9^{9^{9^9}}", "9^9^9^9", r"\frac{1}{3}", r"3^{-1}"]
    responses = [rf"\boxed{{{each}}}" for each in answers]
    stuck, *others = grades_by(Reward(workers=1, timeout_seconds=3), *responses, answer=r"\frac{1}{3}")
    assert "took more than 3 s" in stuck.error
    assert [each.reward for each in others] == [0, 0, 1, 1]


@pytest.mark.integration
def test_an_async_reward_gets_any_text(tmp_path):
    responses = ["", "a\nb\r\u2028é\0", "x" * 500_000]
    assert grades(tmp_path, "waits", *responses) == [
        Grade(len(response), right=bool(response), credit=len(response)) for response in responses
    ]


@pytest.mark.integration
def test_a_reward_that_cannot_be_imported_stops_the_stage(tmp_path):
    with pytest.raises(EngineError, match="Importing the reward raised ModuleNotFoundError"):
        grades(tmp_path, "any", "1", source="import not_installed")


def test_failures_warn_ever_more_seldom_and_stop_the_stage_past_their_share(tmp_path):
    events = EventLog(tmp_path / "events.jsonl")
    failures = Failures(0.1, events)
    for number in range(3000):
        failures.note(Grade(None, "It broke") if number % 20 == 0 else Grade(0.0), row=4)
    assert len(events.read_new()) == 8
    with pytest.raises(EngineError, match=r"101 of 1000 responses got no reward.*row 5: It broke"):
        for _ in range(60):
            failures.note(Grade(None, "It broke"), row=4)
