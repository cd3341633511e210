from hypothesis import given
from hypothesis import strategies as st

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.engines.trainers.micro_batches import (
    PromptGroup,
    Response,
    fewest_micro_batches,
    micro_batches,
    prefix_groups,
    tokens_in,
)
from tests.engines.trainers.strategies import batches_of_groups

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6)


def pairs(groups):
    return sorted(
        (group.prompt, response.token_ids, response.start) for group in groups for response in group.responses
    )


@given(batches_of_groups, st.integers(1, 60), st.integers(0, 3))
def test_each_response_is_in_one_micro_batch_within_the_budget_even_if_other_ranks_need_more(groups, budget, more):
    rows = micro_batches(groups, budget, count := fewest_micro_batches(groups, budget) + more)
    assert len(rows) == count
    assert pairs(group for row in rows for group in row) == pairs(groups)
    for row in rows:
        assert tokens_in(row) <= budget or len(pairs(row)) == 1


def test_a_prompt_is_not_repeated_without_need():
    groups = [PromptGroup([1] * 50, [Response([2] * 10, 0)] * 8)] * 4
    assert (fewest_micro_batches(groups, 1000), fewest_micro_batches([], 1000)) == (1, 1)
    assert micro_batches(groups, 1000, 1) == [groups]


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
