from collections import Counter

import pytest

from reprise.engines.sync.plan import Lanes


@pytest.mark.parametrize(
    ("ranks", "replicas", "size"),
    [(4, 1, 1), (4, 1, 2), (2, 5, 4), (48, 10, 8), (384, 80, 8), (346, 678, 1), (64, 2, 8)],
)
def test_every_rank_of_both_sides_has_a_link_and_none_has_more_than_the_ratio_of_the_sides(ranks, replicas, size):
    lanes = Lanes(ranks, [size], replicas)
    routes = [lanes.assign(str(each), size) for each in range(replicas)]
    sending = Counter(route.sender for own in routes for route in own)
    assert len(sending) == ranks
    assert max(sending.values()) == -(-replicas * lanes.count // ranks)
    for own in routes:
        assert [route.sender % lanes.count for route in own] == list(range(lanes.count))
        assert len({route.receiver for route in own}) == min(size, ranks)


def test_a_replacement_gets_the_ranks_that_the_lost_replica_had():
    lanes = Lanes(6, [2], 3)
    _, second, _ = (lanes.assign(name, 2) for name in "abc")
    lanes.release("b")
    assert lanes.assign("d", 2) == second


def test_a_colocated_rank_is_linked_to_the_trainers_rank_on_its_device():
    lanes = Lanes(8, [4, 2], 2, colocated=True)
    lanes.ranks_under["replica"] = [3, 4, 5, 6]
    assert lanes.assign("replica", 4) == [(4, 1, True), (3, 0, True)]
    assert not any(route.shares_device for route in lanes.assign("the old policy", 1))
