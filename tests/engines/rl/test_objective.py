import math

import pytest
import torch

from reprise.artifacts.recipe.schema import Algorithm
from reprise.engines.rl.advantages import group_relative
from reprise.engines.rl.losses import clipped_surrogate, token_weights


def test_advantages_are_standard_scores_within_each_group():
    advantages = group_relative(torch.tensor([1.0, 5, 0, 7, 0, 0]), torch.tensor([0, 1, 0, 1, 0, 0]))
    assert advantages.tolist() == pytest.approx([1.5, -math.sqrt(0.5), -0.5, math.sqrt(0.5), -0.5, -0.5], abs=1e-5)


def test_equal_rewards_have_no_advantage_even_when_their_mean_rounds():
    assert not group_relative(torch.full((7,), 0.7), torch.zeros(7)).any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "clipped"),
    [(1.25, 2, -2.5, False), (1.5, 2, -2.6, True), (0.5, 2, -1.0, False), (0.5, -2, 1.6, True), (1.5, -2, 3.0, False)],
)
def test_the_clip_stops_only_steps_that_went_the_wanted_way(ratio, advantage, loss, clipped):
    logprob = torch.tensor([math.log(ratio) - 1], requires_grad=True)
    algorithm = Algorithm(clip_low=0.2, clip_high=0.3)
    result = clipped_surrogate(logprob, torch.tensor([-1.0]), torch.tensor([advantage]), algorithm)
    result.losses.backward()
    assert (result.losses.item(), result.clipped.item()) == (pytest.approx(loss), clipped)
    assert logprob.grad.item() == pytest.approx(0 if clipped else loss)


def test_weights_make_answers_or_tokens_count_alike():
    lengths = torch.tensor([1, 4])
    assert token_weights(lengths, Algorithm(loss_average="sequence")).tolist() == pytest.approx([1 / 2, 1 / 8])
    assert token_weights(lengths, Algorithm(loss_average="token")).tolist() == pytest.approx([1 / 5, 1 / 5])
