"""From a prompt to stored samples and metrics, with scripted replies and a real grader."""

import asyncio
from types import SimpleNamespace

import pytest

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.formats.rollouts import from_table, to_table
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.base import Completion, Sampling
from reprise.engines.orchestrator.metrics import batch_metrics
from reprise.engines.rewards.grader import Grader
from reprise.engines.rollout.groups import summarise
from reprise.engines.rollout.sampler import Sampler

PROMPT = Prompt(0, "Count.<think>", [1], "7", source="sums", columns='{"bonus": 4}')
SOURCE = """
def bonus(response, answer, prompt, source, columns):
    return columns["bonus"] if (prompt, source) == ("Count.<think>", "sums") else None

async def episode(episode):
    await episode.generate()
    return {"score": episode.columns["bonus"], "right": episode.source != "sums"}
"""


def group(folder, reward, rollout, *replies, **options):
    (folder / "sampled.py").write_text(SOURCE)
    waiting = iter(replies)

    async def complete(*_):
        ids = [*next(waiting).encode(), 0]
        return Completion(ids, [-1.0] * len(ids), [0] * len(ids), cut_off=False)

    async def sample():
        session = SimpleNamespace(complete=complete, prefill=lambda _: asyncio.sleep(0), finish_response=lambda: None)
        tokenizer = SimpleNamespace(decode=lambda ids: bytes(list(ids)).decode(), markers=(), encode=list)
        async with Grader(reward, 60) as grader:
            sampler = Sampler(tokenizer, grader, rollout)
            return await sampler.group(session, 0, PROMPT, "seed", Sampling(99, 1, (0,)), len(replies), **options)

    return asyncio.run(sample())


def test_the_row_reaches_the_reward_and_the_grade_reaches_the_record(tmp_path):
    bonus = {"name": f"{tmp_path}/sampled.py:bonus", "weight": 0.5, "decides": False}
    samples = group(tmp_path, Reward(parts=[{"name": "exact"}, bonus]), Rollout(), "</think>7", "</think>8", "7", "7")
    stored = from_table(to_table(samples))
    assert (stored[0].response_ids, stored[0].logprobs) == ([*b"</think>7", 0], [-1.0] * 10)
    assert [(each.reward, each.right, each.final_answer) for each in stored[:3]] == [
        (3, True, "7"),
        (2, False, "8"),
        (2, False, None),
    ]
    metrics = batch_metrics(summarise(stored[:2])[0], summarise(stored[2:])[0], step=1)
    assert [metrics[name] for name in ("right", "reward_parts/exact", "reward_parts/bonus")] == [0.5, 0.5, 4]
    assert (metrics["right_with_filtered"], metrics["reward_parts_with_filtered/exact"]) == (0.25, 0.25)


def test_an_episode_sees_the_row_and_can_grade_itself(tmp_path):
    (sample,) = group(tmp_path, Reward(name="exact"), Rollout(episode=f"{tmp_path}/sampled.py:episode"), "</think>7")
    assert (sample.reward, sample.right) == (4, False)


def test_the_reward_reads_up_to_a_stop_string_and_the_trainer_gets_its_tokens_too(tmp_path):
    (sample,) = group(tmp_path, Reward(name="exact"), Rollout(stop=["Q:"]), "</think>7Q: 8")
    assert (sample.response, sample.right, sample.cut_off) == ("</think>7", True, False)
    assert (bytes(list(sample.response_ids)), len(sample.logprobs)) == (b"</think>7Q:", 11)


@pytest.mark.parametrize(
    ("expects_right", "first_two", "made"),
    [(False, "88", 2), (True, "77", 2), (False, "77", 8), (True, "88", 8), (False, "87", 8), (None, "88", 8)],
)
def test_a_group_is_given_up_only_if_it_begins_as_expected(tmp_path, expects_right, first_two, made):
    replies = [f"</think>{each}" for each in first_two + "787878"]
    samples = group(tmp_path, Reward(name="exact"), Rollout(), *replies, expects_right=expects_right)
    assert [each.response for each in samples] == replies[:made]
