import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from reprise.artifacts.formats.outputs import Part
from reprise.engines.rollout.prompt_order import PromptOrder

PARTS = st.lists(
    st.builds(Part, rows=st.integers(1, 9), weight=st.sampled_from([0.1, 0.25, 1, 3, 7])), min_size=2, max_size=4
)


@given(st.integers(1, 20), st.integers(0, 99))
def test_each_epoch_has_each_row_once(rows, seed):
    for epoch in range(3):
        assert sorted(PromptOrder(rows, seed).row_of(epoch * rows + place) for place in range(rows)) == list(
            range(rows)
        )


def test_the_order_changes_with_the_epoch_and_the_seed():
    orders = {tuple(PromptOrder(20, seed).row_of(start + n) for n in range(20)) for start in (0, 20) for seed in (0, 1)}
    assert len(orders) == 4


@settings(max_examples=30)
@given(PARTS, st.integers(0, 9))
def test_a_mix_keeps_its_weights_at_every_prompt_and_each_source_its_epochs(parts, seed):
    owners = [source for source, part in enumerate(parts) for _ in range(part.rows)]
    order, total = PromptOrder(len(owners), seed, parts), sum(part.weight for part in parts)
    rows, counts = [order.row_of(index) for index in range(120)], Counter()
    for count, row in enumerate(rows, 1):
        counts[owners[row]] += 1
        assert all(abs(counts[source] - count * part.weight / total) <= 1.5 for source, part in enumerate(parts))
    for source, part in enumerate(parts):
        own = [row for row in rows if owners[row] == source]
        for end in range(part.rows, len(own) + 1, part.rows):
            assert len(set(own[end - part.rows : end])) == part.rows
    resumed = PromptOrder(len(owners), seed, parts)
    assert [resumed.row_of(index) for index in range(119, 59, -1)] == rows[:59:-1]


def test_sources_without_weights_are_shuffled_as_one():
    order = PromptOrder(30, 4, [Part(rows=10), Part(rows=20)])
    assert [order.row_of(index) for index in range(30, 60)] == random.Random("order 4 1").sample(range(30), 30)
