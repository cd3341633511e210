"""A tool that blocks holds up its own episode, and no other."""

import asyncio
import io
import threading
from contextlib import redirect_stdout
from types import SimpleNamespace
from unittest import mock

import pytest

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.errors import InputError
from reprise.engines.inference.base import Completion, Sampling
from reprise.engines.jobs.dry_run import try_episode
from reprise.engines.rl.episodes import Episode, run_episode
from tests.watching import eventually

TOKENIZER = SimpleNamespace(decode=lambda _: "reply", render_after_reply=lambda _: "", encode=lambda _: [[5]])


async def complete(*_):
    assert threading.current_thread() is threading.main_thread()
    await asyncio.sleep(0)
    return Completion([7, 0], [0.0, 0.0], [0, 0], cut_off=False)


def episode(generate=complete):
    return Episode(Prompt(0, "?", [1], "7"), generate, TOKENIZER, Sampling(99, 1, (0,)), "seed")


def test_all_episodes_can_block_at_once():
    all_are_blocked = threading.Barrier(100, timeout=60)

    async def meet(episode):
        await episode.generate()
        place = all_are_blocked.wait()
        await episode.generate()
        return place

    async def play_all():
        return await asyncio.gather(*(run_episode(meet, episode(), 60) for _ in range(100)))

    assert sorted(asyncio.run(play_all())) == list(range(100))


@pytest.mark.parametrize("redirect", [redirect_stdout, lambda stream: mock.patch("sys.stdout", stream)])
def test_tools_that_catch_their_output_at_once_get_their_own(redirect, capsys):
    together = threading.Barrier(4, timeout=60)

    async def run_code(episode):
        await episode.generate()
        with redirect(caught := io.StringIO()):
            print(place := together.wait())
            together.wait()
        return caught.getvalue() == f"{place}\n"

    async def play_all():
        return await asyncio.gather(*(run_episode(run_code, episode(), 60) for _ in range(4)))

    assert asyncio.run(play_all()) == [True] * 4
    print("the job's")
    assert capsys.readouterr().out == "the job's\n"


def test_episodes_that_share_the_jobs_loop_can_share_a_semaphore_and_have_the_main_thread():
    limit = asyncio.Semaphore(2)

    async def limited(episode):
        async with limit:
            await episode.generate()
        return threading.current_thread()

    async def play_all():
        return await asyncio.gather(*(run_episode(limited, episode(), 60, shares_loop=True) for _ in range(6)))

    assert set(asyncio.run(play_all())) == {threading.main_thread()}


def test_one_that_stays_blocked_times_out_and_changes_nothing_when_it_wakes():
    stuck, released, threads = episode(), threading.Event(), []

    async def wait(episode):
        threads.append(threading.current_thread())
        await episode.generate()
        released.wait(60)
        await episode.generate()

    async def play_and_release():
        with pytest.raises(TimeoutError, match="tool_timeout_seconds"):
            await run_episode(wait, stuck, 0.5)
        released.set()
        await asyncio.to_thread(threads[0].join, 60)

    asyncio.run(play_and_release())
    assert (threads[0].is_alive(), list(stuck.transcript.token_ids)) == (False, [7, 0])


def test_an_endless_loop_is_ended(monkeypatch):
    monkeypatch.setattr("reprise.engines.rl.episode_threads._SECONDS_TO_CLEAN_UP", 0)
    threads = []

    async def spin(_):
        threads.append(threading.current_thread())
        while True:
            pass

    async def play_and_wait():
        with pytest.raises(TimeoutError):
            await run_episode(spin, episode(), 0.2)
        await asyncio.to_thread(eventually, lambda: threads and not threads[0].is_alive(), seconds=30)

    asyncio.run(play_and_wait())
    assert not threads[0].is_alive()


def test_a_reply_that_the_episode_gives_up_is_cancelled_and_the_next_one_comes():
    begun, cancelled = threading.Event(), []

    async def slow_at_first(*arguments):
        if not begun.is_set():
            begun.set()
            try:
                await asyncio.sleep(600)
            finally:
                cancelled.append(True)
        return await complete(*arguments)

    async def impatient(episode):
        first = asyncio.create_task(episode.generate())
        await asyncio.to_thread(begun.wait, 60)
        first.cancel()
        await asyncio.wait([first])
        return await episode.generate()

    assert (asyncio.run(run_episode(impatient, episode(slow_at_first), 60)), cancelled) == ("reply", [True])


@pytest.mark.parametrize(
    ("name", "shared", "is_refused"),
    [
        ("a", "asyncio.Semaphore(2)", True),
        ("b", "httpx.AsyncClient()", True),
        ("c", "threading.Semaphore(2)", False),
        ("d", "{'search': asyncio.Lock()}", True),
        ("e", "type('Tools', (), {'limit': asyncio.Semaphore(2)})", True),
    ],
)
def test_what_belongs_to_one_event_loop_cannot_be_shared(tmp_path, name, shared, is_refused):
    file = tmp_path / f"shares_{name}.py"
    file.write_text(f"import asyncio, httpx, threading\nLIMIT = {shared}\nasync def solve(episode): pass")
    if is_refused:
        with pytest.raises(InputError, match="share `LIMIT`"):
            try_episode(f"{file}:solve")
    assert try_episode(f"{file}:solve", shares_loop=is_refused) is None
