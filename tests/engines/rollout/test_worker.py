"""Rollout workers between the driver's dispatcher and scripted generators."""

import asyncio
from types import SimpleNamespace

import pyarrow as pa

from reprise.artifacts.data.tokens.prompts import Prompt, write_prompts
from reprise.artifacts.errors import EngineError
from reprise.artifacts.files.documents import open_table, read_table
from reprise.artifacts.formats import rollouts
from reprise.artifacts.formats.rollouts import TRAINED, Sample, SampleFiles, copied, from_table, to_table
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.base import Completion, Sampling
from reprise.engines.inference.router import Router
from reprise.engines.models.flops import Work
from reprise.engines.rewards.base import Grade
from reprise.engines.rollout.dispatcher import Dispatcher
from reprise.engines.rollout.sampler import Sampler
from reprise.engines.rollout.worker import GroupRequest
from reprise.engines.system.concurrency import Background
from tests.engines.rollout.workers import add_replica


async def writing(*_):
    return Completion([5, 6], [-1.0, -2.0], [0, 1], cut_off=True)


def with_replicas(folder, scenario, completes, grade, **rollout):
    write_prompts([Prompt(row, "text", [row], "7") for row in range(2)], folder / "prompts.parquet")
    job = SimpleNamespace(rollout=Rollout(**rollout), reward=Reward())
    grader = SimpleNamespace(grade=grade, share_limits=id, take_usage=lambda: {"usage/judge/requests": 2})
    sampler = Sampler(SimpleNamespace(decode=str), grader, job.rollout)

    async def main():
        router, background = Router(concurrency=2), Background()
        dispatcher = Dispatcher(router, job, None)
        for number, complete in enumerate(completes):
            generator = SimpleNamespace(complete=complete, prefill=lambda _: asyncio.sleep(0), take_work=Work)
            add_replica(router, background, str(number), generator, sampler)

        async def group(row):
            request = GroupRequest(folder / "prompts.parquet", row, 10 + row, "seed", Sampling(2, 1, ()), 2)
            return await dispatcher.group(await router.open_session(2), request)

        return await asyncio.wait_for(background.run(scenario(dispatcher, group)), 30)

    return asyncio.run(main())


def test_a_response_makes_room_before_it_is_graded_and_the_counts_reach_the_driver(tmp_path):
    waiting, all_are_there = [], asyncio.Event()

    async def grade(submission):
        waiting.append(submission)
        if len(waiting) == 4:
            all_are_there.set()
        await all_are_there.wait()
        return Grade(0.5)

    async def scenario(dispatcher, group):
        groups = await asyncio.gather(group(0), group(1))
        await dispatcher.router.changes.until(lambda: dispatcher.router.tokens == 8)
        assert [dispatcher.take_usage()["usage/judge/requests"] for _ in range(2)] == [4, 0]
        return groups[1]

    group = with_replicas(tmp_path, scenario, [writing], grade)
    summaries = [
        (each.group, each.reward, each.written, each.first_version, each.last_version) for each in group.responses
    ]
    assert summaries == [(11, 0.5, 2, 0, 1)] * 2
    assert [(each.prompt_ids, each.response_ids) for each in from_table(group.table())] == [([1], [5, 6])] * 2


def test_a_server_that_fails_is_no_failure_of_the_episode(tmp_path):
    (tmp_path / "one_turn.py").write_text("async def episode(episode):\n    await episode.generate()\n    return 1\n")

    async def failing(*_):
        raise EngineError("gone")

    episode = f"{tmp_path}/one_turn.py:episode"
    group = with_replicas(
        tmp_path, lambda _, group: group(0), [failing, writing], None, episode=episode, share_event_loop=True
    )
    assert (group.replica, [each.reward for each in group.responses]) == ("1", [1, 1])


def table_of(group):
    return to_table(
        [Sample(group, 0, "Q", "A", "7", 1.0, False, [1], [group] * 99, [0.0] * 99, [0] * 99, experts=b"1")]
    )


def test_groups_are_stored_as_one_table_of_them_would_be(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "_BYTES_IN_A_ROW_GROUP", 3000)
    files, tables = SampleFiles(tmp_path), list(map(table_of, range(7)))
    files.write(TRAINED, 1, pa.concat_tables(tables))
    files.write_groups(TRAINED, 2, tables)
    assert read_table(files.path(TRAINED, 2)) == read_table(files.path(TRAINED, 1))
    assert open_table(files.path(TRAINED, 2)).num_row_groups == 3


def test_a_copy_holds_nothing_of_its_original():
    def addresses(table):
        return {each.address for column in table.columns for each in column.chunk(0).buffers() if each and each.size}

    table = table_of(0)
    assert copied(table) == table
    assert addresses(copied(table)).isdisjoint(addresses(table))
