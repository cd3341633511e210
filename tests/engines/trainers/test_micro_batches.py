import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.engines.trainers.micro_batches import PromptGroup, Response, partition_micro_batches, tokens_in
from tests.engines.trainers.forests import forests


def pairs(groups):
    return sorted((group.prompt, answer.token_ids, answer.start) for group in groups for answer in group.responses)


@given(forests, st.integers(1, 60), st.integers(1, 5))
def test_each_answer_goes_to_one_rank_once_within_the_budget(groups, budget, ranks):
    shares = partition_micro_batches(groups, budget, ranks)
    assert (len(shares), len({len(share) for share in shares})) == (ranks, 1)
    micro_batches = [micro_batch for share in shares for micro_batch in share]
    assert pairs(group for micro_batch in micro_batches for group in micro_batch) == pairs(groups)
    for micro_batch in micro_batches:
        assert tokens_in(micro_batch) <= budget or len(pairs(micro_batch)) == 1


@pytest.mark.parametrize(("prompts", "ranks"), [(3, 2), (5, 4), (32, 8)])
def test_long_tailed_answers_load_the_ranks_alike(prompts, ranks):
    source = random.Random(0)
    groups = [
        PromptGroup([1] * 50, [Response([2] * min(4000, 1 + int(source.lognormvariate(6, 1))), 0) for _ in range(16)])
        for _ in range(prompts)
    ]
    busiest = max(sum(map(tokens_in, share)) for share in partition_micro_batches(groups, 8192, ranks))
    assert busiest < 1.05 * tokens_in(groups) / ranks


def test_a_prompt_is_not_repeated_without_need():
    groups = [PromptGroup([1] * 50, [Response([2] * 10, 0)] * 8)] * 4
    assert partition_micro_batches(groups, 1000, 1) == [[groups]]
    assert partition_micro_batches(groups, 1000, 2) == [[groups[:2]]] * 2
