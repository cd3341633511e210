from hypothesis import given
from hypothesis import strategies as st

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.engines.trainers.micro_batches import prefix_groups, tokens_in

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6)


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
        (answer.start + number, (group.prompt + answer.token_ids[: place + 1], group.images))
        for group in prefix_groups(batch)
        for answer in group.responses
        for number, place in enumerate(answer.scored)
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
