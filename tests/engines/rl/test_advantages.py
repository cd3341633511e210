"""Worked by hand from each paper's formula."""

import math

import pytest
import torch

from reprise.engines.rl import advantages


def outcomes(rewards, groups, lengths=None):
    lengths = lengths or [1] * len(rewards)
    return advantages.Outcomes(*map(torch.tensor, (rewards, groups, lengths, [0.0] * sum(lengths))))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (advantages.standardised, [1.5, -math.sqrt(0.5), -0.5, math.sqrt(0.5), -0.5, -0.5]),
        (advantages.centred, [0.75, -1, -0.25, 1, -0.25, -0.25]),
        (advantages.leave_one_out, [1, -2, -1 / 3, 2, -1 / 3, -1 / 3]),
    ],
)
def test_responses_are_compared_within_their_group(function, expected):
    assert function(outcomes([1.0, 5, 0, 7, 0, 0], [0, 1, 0, 1, 0, 0])).tolist() == pytest.approx(expected, abs=1e-5)


def test_a_tokens_return_has_only_the_penalties_from_it_on():
    # Rewards of 4 and 1, less the penalties, so the returns are 1, 2 and 0.
    everything = advantages.OwnResponses(torch.arange(2), torch.tensor([2, 1]), lambda own: own)
    result = advantages.standardised_returns(torch.tensor([1.0, 0]), torch.tensor([1.0, 2, 1]), everything)
    assert result.tolist() == pytest.approx([0, 1, -1], abs=1e-5)


def test_a_batch_is_standardised_over_its_tokens():
    result = advantages.batch_standardised(outcomes([0.0, 1], [0, 1], lengths=[3, 1]))
    assert result.tolist() == pytest.approx([-0.5, 1.5], abs=1e-5)


@pytest.mark.parametrize("name", ["standardised", "centred", "leave_one_out", "batch_standardised"])
def test_equal_rewards_have_no_advantage_even_when_their_mean_rounds(name):
    assert not getattr(advantages, name)(outcomes([0.7] * 7, [0] * 7)).any()


def test_the_overlong_penalty_rises_over_the_buffer():
    lengths = torch.tensor([1, 16384, 17408, 20480])
    assert advantages.overlong_penalties(lengths, limit=20480, buffer=4096).tolist() == [0, 0, 0.25, 1]
