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
import asyncio, os, re, subprocess, sys, time, numpy

def evaluates(response, answer):
    print("noise", sys.stdin.read())
    return eval(response)

async def waits(response, answer):
    await asyncio.sleep(0)
    return len(response)

def runs_a_loop(response, answer):
    return asyncio.run(waits(response, answer))

running = set()

async def misbehaves(response, answer):
    # Gives the number of calls that were under way in its process.
    running.add(mark := object())
    await asyncio.sleep(0.5)
    under_way = len(running)
    if response == "hangs":
        await asyncio.create_subprocess_exec("sleep", "600")
        await asyncio.Event().wait()
    if response.startswith("sleeps"):
        time.sleep(float(response.split()[1]))
    if response == "dies":
        os._exit(1)
    await asyncio.sleep(0.1)
    running.remove(mark)
    return under_way
"""


def grades(folder, function, *responses, source=SOURCE, **settings):
    (folder / "mine.py").write_text(source)
    return grades_by(Reward(name=f"{folder}/mine.py:{function}", timeout_seconds=2, **settings), *responses)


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
def test_a_plain_function_may_run_an_event_loop_of_its_own(tmp_path):
    assert grades(tmp_path, "runs_a_loop", "abc")[0].reward == 3


@pytest.mark.integration
def test_async_calls_share_a_process_up_to_the_concurrency_and_waiting_for_room_is_no_timeout(tmp_path):
    found = grades(tmp_path, "misbehaves", *[""] * 20, workers=1, concurrency=5)
    assert {each.error for each in found} == {None} and max(each.reward for each in found) == 5


@pytest.mark.integration
@pytest.mark.parametrize(("fault", "message"), [("hangs", "took more"), ("sleeps 600", "took more"), ("dies", "died")])
def test_an_async_call_that_hangs_blocks_or_dies_costs_only_itself(tmp_path, fault, message):
    before, culprit, after = grades(tmp_path, "misbehaves", "", fault, "", workers=1)
    assert (before.error, culprit.reward, message in culprit.error, after.error) == (None, None, True, None)


@pytest.mark.integration
def test_async_calls_that_are_in_time_alone_do_not_fail_by_blocking_each_other(tmp_path):
    assert [each.error for each in grades(tmp_path, "misbehaves", *["sleeps 0.6"] * 3, workers=1)] == [None] * 3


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


def test_the_stop_names_its_key_and_the_most_frequent_causes(tmp_path):
    failures = Failures(0.1, EventLog(tmp_path / "events.jsonl"), "rollout.agent.max_failure_share", "episodes")
    for row, error in enumerate(["Port 80 is closed", "Port 81 is closed", "Port 82 is closed", "It hung."]):
        failures.note(Grade(None, error), row)
    with pytest.raises(EngineError) as raised:
        failures.require_few(4, 10)
    assert "4 of 10 episodes got no reward, which is more than `rollout.agent.max_failure_share`" in str(raised.value)
    assert "3 failed like row 3: Port 82 is closed. 1 failed like row 4: It hung. Fix" in str(raised.value)
