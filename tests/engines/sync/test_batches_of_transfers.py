import random
from collections import namedtuple

from reprise.engines.models.batching import in_distinct_batches

Transfer = namedtuple("Transfer", "source target shard")


def test_no_batch_repeats_a_peer_and_both_ends_have_a_transfer_in_the_same_batch():
    chance = random.Random(0)
    transfers = [Transfer(*chance.sample(range(4), 2), shard) for shard in range(100)]
    numbers = {transfer: [] for transfer in transfers}
    for rank in range(4):
        own = [each for each in transfers if each.target == rank] + [each for each in transfers if each.source == rank]
        for number, batch in enumerate(in_distinct_batches(own, lambda each: each[:2])):
            assert len({each[:2] for each in batch}) == len(batch)
            for transfer in batch:
                numbers[transfer].append(number)
    assert all(one_end == other_end for one_end, other_end in numbers.values())
