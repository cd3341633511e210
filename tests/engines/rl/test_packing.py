import torch
from hypothesis import given
from hypothesis import strategies as st

from reprise.engines.rl.packing import Answer, Tree, pack, share_of_rank

tokens = st.lists(st.integers(1, 99), min_size=1, max_size=12)
answers = tokens.map(lambda ids: Answer(ids, [0.0] * len(ids), advantage=1.0, weight=1.0))
forests = st.lists(st.builds(Tree, tokens, st.lists(answers, min_size=1, max_size=5)), min_size=1, max_size=5)


def pairs(trees):
    return sorted((tree.prompt, answer.token_ids) for tree in trees for answer in tree.answers if answer.weight)


@given(forests, st.integers(1, 60), st.integers(1, 5))
def test_each_answer_goes_to_one_rank_once_within_the_budget(trees, budget, ranks):
    shares = [share_of_rank(trees, budget, rank, ranks) for rank in range(ranks)]
    assert all(shares)
    micro_batches = [micro_batch for share in shares for micro_batch in share]
    assert pairs(tree for micro_batch in micro_batches for tree in micro_batch) == pairs(trees)
    for micro_batch in micro_batches:
        assert sum(tree.tokens for tree in micro_batch) <= budget or len(pairs(micro_batch)) == 1


@given(forests, st.integers(1, 4))
def test_each_target_is_predicted_from_its_prompt_and_the_answer_before_it(trees, multiple):
    packed = pack(trees, multiple, torch.device("cpu"))
    segments = [each.tolist() for each in packed.token_ids.split(packed.lengths)]
    contexts = [
        ([] if prefix is None else segments[prefix]) + segment[:end]
        for segment, prefix in zip(segments, packed.prefixes, strict=True)
        for end in range(1, len(segment) + 1)
    ]
    assert [(contexts[at], target) for at, target in zip(packed.scored, packed.targets.tolist(), strict=True)] == [
        (tree.prompt + answer.token_ids[:place], token)
        for tree in trees
        for answer in tree.answers
        for place, token in enumerate(answer.token_ids)
    ]
    assert packed.positions.tolist() == [len(context) - 1 for context in contexts]
    assert len(packed.token_ids) % multiple == 0
    assert len(packed.token_ids) - sum(tree.tokens for tree in trees) < multiple
