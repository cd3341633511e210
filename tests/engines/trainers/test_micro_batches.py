import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.engines.trainers.micro_batches import (
    PromptGroup,
    Response,
    partition_micro_batches,
    prefix_groups,
    tokens_in,
)
from tests.engines.trainers.strategies import batches_of_groups

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6)


def pairs(groups):
    return sorted(
        (group.prompt, response.token_ids, response.start) for group in groups for response in group.responses
    )


@given(batches_of_groups, st.integers(1, 60), st.integers(1, 5))
def test_each_response_goes_to_one_rank_once_within_the_budget(groups, budget, ranks):
    shares = partition_micro_batches(groups, budget, ranks)
    assert (len(shares), len({len(share) for share in shares})) == (ranks, 1)
    micro_batches = [micro_batch for share in shares for micro_batch in share]
    assert pairs(group for micro_batch in micro_batches for group in micro_batch) == pairs(groups)
    for micro_batch in micro_batches:
        assert tokens_in(micro_batch) <= budget or len(pairs(micro_batch)) == 1


@pytest.mark.parametrize(("prompts", "ranks"), [(3, 2), (5, 4), (32, 8)])
def test_long_tailed_responses_load_the_ranks_alike(prompts, ranks):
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


@st.composite
def examples(draw):
    response = draw(TOKENS)
    mask = [True, *draw(st.lists(st.booleans(), min_size=len(response) - 1, max_size=len(response) - 1))]
    images = draw(st.sampled_from([(), (), ("a.png",), ("b.png",)]))
    return Prompt(0, "", draw(TOKENS), "", images=images, response_ids=response, loss_mask=mask)


@given(st.lists(examples(), min_size=1, max_size=12))
def test_each_token_with_loss_is_scored_once_after_its_own_context(batch):
    wanted = [
        ([*each.token_ids, *each.response_ids[: place + 1]], each.images)
        for each in batch
        for place, counts in enumerate(each.loss_mask)
        if counts
    ]
    scored = [
        (response.start + number, (group.prompt + response.token_ids[: place + 1], group.images))
        for group in prefix_groups(batch)
        for response in group.responses
        for number, place in enumerate(response.scored)
    ]
    assert sorted(scored) == list(enumerate(wanted))
    assert all(group.prompt for group in prefix_groups(batch))


def test_each_of_several_system_prompts_is_shared():
    header, systems = [1, 2], ([3] * 100, [4] * 100)
    batch = [
        Prompt(0, "", [*header, *system, question], "", response_ids=[9], loss_mask=[True])
        for question in range(10, 15)
        for system in systems
    ]
    assert tokens_in(prefix_groups(batch)) == 2 * 101 + 10 * 2
