import asyncio

from hypothesis import given
from hypothesis import strategies as st

from reprise.engines.rl.buffer import Buffer
from reprise.engines.rl.sampler import rows_of_step


@given(st.integers(1, 20), st.integers(1, 9), st.integers(0, 99))
def test_each_epoch_has_each_row_once(rows, per_step, seed):
    drawn = [row for step in range(1, 2 * rows + 1) for row in rows_of_step(step, per_step, rows, seed)]
    for start in range(0, len(drawn), rows):
        assert sorted(drawn[start : start + rows]) == list(range(rows))


def test_the_order_changes_with_the_epoch_and_the_seed():
    assert len({tuple(rows_of_step(step, 20, 20, seed)) for step in (1, 2) for seed in (0, 1)}) == 4


@given(st.integers(0, 5), st.integers(0, 10), st.integers(0, 4))
def test_a_batch_starts_as_early_as_the_staleness_bound_allows_and_no_earlier(done, count, max_staleness):
    async def ages():
        async def sample(step):
            return step, version

        version, steps, found = done, range(done + 1, done + count + 1), []
        buffer = Buffer(sample, steps, max_staleness)
        for step in steps:
            buffer.admit(version)
            await asyncio.sleep(0)
            batch_step, started_at = await buffer.take(step)
            assert batch_step == step
            found.append(version - started_at)
            version = step
        return found

    assert asyncio.run(ages()) == [min(index, max_staleness) for index in range(count)]
