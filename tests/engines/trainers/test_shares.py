import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise.engines.trainers.shares import DataRank, Prefix, divide

PROMPT = 50


def shares_of(groups, copies, shares_prompts=True):
    """`groups` has the lengths of each one's responses. Gives each share as pairs of a group's number and a length."""
    responses = [(number, length) for number, own in enumerate(groups) for length in own]
    members = [[index for index, (own, _) in enumerate(responses) if own == number] for number in range(len(groups))]
    ranks = [DataRank(copy, reports, shares_prompts) for copy in range(copies) for reports in (False, True)]
    shares = divide([Prefix(PROMPT, own) for own in members], [PROMPT + length for _, length in responses], ranks)
    assert sorted(index for share in shares for index in share) == list(range(len(responses)))
    assert len(shares) == copies and all(share == sorted(share) for share in shares)
    return [[responses[index] for index in share] for share in shares]


def long_tailed(prompts):
    source = random.Random(0)
    return [[min(4000, 1 + int(source.lognormvariate(6, 1))) for _ in range(16)] for _ in range(prompts)]


@given(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=5), max_size=5), st.integers(1, 5), st.booleans())
def test_each_response_goes_to_one_copy(groups, copies, shares_prompts):
    shares_of(groups, copies, shares_prompts)


@pytest.mark.parametrize(("prompts", "copies"), [(3, 2), (5, 4), (32, 8)])
def test_long_tailed_responses_load_the_copies_alike(prompts, copies):
    def tokens(share):
        return (PROMPT - 1) * len(dict(share)) + sum(length for _, length in share)

    groups = long_tailed(prompts)
    assert max(map(tokens, shares_of(groups, copies))) < 1.05 * tokens(*shares_of(groups, 1)) / copies


@pytest.mark.parametrize(("groups", "copies"), [([[10] * 8] * 4, 2), (long_tailed(160), 8)])
def test_no_group_is_split_without_need(groups, copies):
    assert sum(len(dict(share)) for share in shares_of(groups, copies)) == len(groups)


def test_a_prompt_that_is_not_shared_counts_for_each_response():
    assert sorted(map(len, shares_of([[1] * 4, [PROMPT]], 2, shares_prompts=False))) == [2, 3]
