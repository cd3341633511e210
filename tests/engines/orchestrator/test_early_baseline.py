"""Whatever befalls the starting model's evaluation, training gets its generators back. The replies are scripted."""

import asyncio
from types import SimpleNamespace

import pytest

from reprise.artifacts.data.tokens.prompts import Prompt, write_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.formats.jobs import SetToScore
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.base import Completion
from reprise.engines.inference.router import Router
from reprise.engines.models.flops import Work
from reprise.engines.orchestrator.validation import score_starting_model
from reprise.engines.rewards.base import Grade
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.system.concurrency import Background
from tests.engines.rollout.workers import add_replica


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, "responds to 300 prompts"),
        ("reward", "the evaluate stage will try again"),
        ("replica", "left to the evaluate stage"),
        ("stop", "left to the evaluate stage"),
    ],
)
def test_it_ends_without_an_error_and_leaves_no_session_taken(tmp_path, fault, said):
    write_prompts([Prompt(row, "text", [row], "7") for row in range(300)], file := tmp_path / "prompts.parquet")
    stored, events = tmp_path / "baseline.parquet", EventLog(tmp_path / "events.jsonl")
    sampling = {"samples": 2, "temperature": 1, "top_p": 1, "top_k": None}
    job = SimpleNamespace(
        sets=[SetToScore(name="test", file=file, responses=tmp_path, baseline=stored, **sampling)],
        tasks=[],
        output=tmp_path,
        model=SimpleNamespace(folder=tmp_path, stop_ids=(0,)),
        max_new_tokens=4,
        pool=Pool(),
        rollout=Rollout(),
        reward=Reward(),
    )

    async def main():
        async def complete(prompt, *_):
            if prompt == [20] and fault == "replica":
                raise EngineError("gone")
            if prompt == [20] and fault == "stop":
                stop.set()
                await asyncio.sleep(600)
            return Completion([5], [0.0], [0], cut_off=True)

        async def grade(_):
            return Grade(None, "it raised") if fault == "reward" else Grade(1.0)

        router, stop = Router(concurrency=8), asyncio.Event()
        parts = SimpleNamespace(complete=complete, prefill=lambda _: asyncio.sleep(0), grade=grade, decode=str)
        vars(parts).update(take_work=Work, take_usage=dict, share_limits=id)
        replica = add_replica(router, background := Background(), "name", parts, Sampler(parts, parts, Rollout()))
        await background.run(score_starting_model(job, Dispatcher(router, job, events), events, stop.wait))
        return replica.responses + replica.sessions

    assert asyncio.run(main()) == 0
    assert said in events.read_new()[-1].message
    assert not stored.exists() if fault else len(read_table(stored)) == 600
