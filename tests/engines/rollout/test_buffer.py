"""The buffer, under any order of starts, finishes, filters, steps, updates and crashes."""

from collections import Counter
from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from reprise.artifacts.formats.checkpoints import DataPosition
from reprise.engines.rollout.buffer import Buffer


@given(st.integers(1, 4), st.integers(0, 4), st.integers(1, 12), st.randoms(use_true_random=True))
def test_no_prompt_is_lost_repeated_or_too_old_and_the_run_never_sticks(size, staleness, steps, random):
    saved_step, saved_position, record = 0, DataPosition(), []
    for last in (steps, random.randint(1, steps), steps, steps + 2):  # a retry may ask for fewer steps, or more
        if last < saved_step:
            continue
        buffer, step = Buffer(saved_position, range(saved_step + 1, last + 1), size, staleness), saved_step
        del record[step:]
        running, crashes = [], last <= steps
        while buffer.version < last and not (crashes and random.random() < 0.01):
            moves = (
                ["start"] * buffer.has_room
                + ["finish"] * bool(running)
                + ["update" if buffer.version < step else "take"]
            )
            move = random.choice(moves)
            if move == "start":
                running.append((buffer.start_prompt(), buffer.version))
            elif move == "finish":
                group = running.pop(random.choice([-1, -1, random.randrange(len(running))]))  # old ones straggle
                (buffer.filter if random.random() < 0.3 else buffer.finish)(group[0], group)
            elif move == "update":
                if step == last or random.random() < 0.4:
                    saved_step, saved_position = step, buffer.position
                buffer.version = step
            elif taken := buffer.take():
                groups, filtered = taken
                step += 1
                assert len(groups) == size
                assert all(step - 1 - version <= staleness for _, version in groups)
                record.append([index for index, _ in groups + filtered])
            else:
                assert moves != ["take"], "nothing can happen"

    assert (len(record), running) == (steps + 2, [])
    assert Counter(chain(saved_position.unsettled, *record)) == Counter(range(saved_position.drawn))


def fill(buffer):
    return [buffer.start_prompt() for _ in iter(lambda: buffer.has_room, False)]


@given(st.integers(1, 4), st.integers(0, 4), st.integers(1, 8))
def test_generation_runs_as_far_ahead_as_the_bound_allows_and_not_past_the_last_step(size, staleness, steps):
    assert len(fill(Buffer(DataPosition(), range(1, steps + 1), size, staleness))) == size * min(1 + staleness, steps)


def test_the_trainer_passes_a_long_response_until_it_would_expire_and_then_waits_for_it():
    buffer = Buffer(DataPosition(), range(1, 99), groups_per_step=2, max_staleness=2)
    slow, *quick = fill(buffer)
    for step in (1, 2):
        for index in quick:
            buffer.finish(index, index)
        assert slow not in buffer.take()[0]
        buffer.version = step
        quick = fill(buffer)
    for index in quick:
        buffer.finish(index, index)
    assert buffer.take() is None
    buffer.finish(slow, slow)
    assert slow in buffer.take()[0]
