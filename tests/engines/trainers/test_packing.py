import torch
from hypothesis import given
from hypothesis import strategies as st

from reprise.engines.trainers.ops.packing import pack
from tests.engines.trainers.strategies import batches_of_groups


@given(batches_of_groups, st.integers(1, 4))
def test_each_target_is_predicted_from_its_prompt_and_the_response_before_it(groups, multiple):
    packed = pack(groups, multiple, torch.device("cpu"))
    segments = [each.tolist() for each in packed.token_ids.split(packed.lengths)]
    contexts = [
        ([] if prefix is None else segments[prefix]) + segment[:end]
        for segment, prefix in zip(segments, packed.prefixes, strict=True)
        for end in range(1, len(segment) + 1)
    ]
    assert [(contexts[at], target) for at, target in zip(packed.scored, packed.targets.tolist(), strict=True)] == [
        (group.prompt + response.token_ids[:place], token)
        for group in groups
        for response in group.responses
        for place, token in enumerate(response.token_ids)
    ]
    assert packed.positions.tolist() == [len(context) - 1 for context in contexts]
    assert len(packed.token_ids) % multiple == 0
    assert len(packed.token_ids) - sum(group.tokens for group in groups) < multiple
    assert packed.batch_indices.tolist() == [
        response.start + place
        for group in groups
        for response in group.responses
        for place in range(len(response.token_ids))
    ]
