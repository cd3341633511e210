"""Worked by hand from each paper's formula. The trainer's tests hold whole gradients against them."""

import math

import pytest
import torch

from reprise.artifacts.recipe.sections.algorithm import Algorithm
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.rl import losses
from reprise.engines.rl.methods import Method


def method(**algorithm):
    return Method.of(Algorithm(**algorithm), Rollout(max_new_tokens=10))


def evaluate(loss, ratios, advantage, **algorithm):
    """For one answer: the losses, their slopes in the log-probabilities, and what was clipped."""
    old = torch.full((len(ratios),), -100.0, dtype=torch.float64)
    logprobs = (torch.tensor(ratios, dtype=torch.float64).log() + old).requires_grad_()
    tokens = losses.Tokens(logprobs, old, old, torch.full_like(old, advantage), [len(ratios)])
    result = loss(tokens, method(**algorithm))
    result.losses.sum().backward()
    return result.losses.tolist(), logprobs.grad.tolist(), result.clipped.tolist()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "clipped"),
    [
        (1.25, 2, -2.5, False),
        (1.5, 2, -2.56, True),
        (1e40, 2, -2.56, True),
        (0.5, 2, -1.0, False),
        (0.5, -2, 1.6, True),
        (1.5, -2, 3.0, False),
        (4.0, -2, 6.0, True),
    ],
)
def test_the_clips_stop_steps_that_went_far_enough_or_far_astray(ratio, advantage, loss, clipped):
    result = evaluate(losses.ppo, [ratio], advantage, name="dapo", dual_clip=3)
    assert result == (pytest.approx([loss]), pytest.approx([0 if clipped else loss]), [clipped])


def test_gspo_clips_whole_responses_by_their_geometric_mean():
    bounds = {"clip_low": 0.2, "clip_high": 0.2}
    inside = pytest.approx([-2.2] * 2)
    assert evaluate(losses.gspo, [4.4, 0.275], 2, **bounds) == (inside, inside, [False] * 2)
    assert evaluate(losses.gspo, [4, 1], 2, **bounds) == (pytest.approx([-2.4] * 2), [0, 0], [True] * 2)


def test_cispo_caps_the_weight_and_keeps_every_gradient():
    _, slopes, clipped = evaluate(losses.cispo, [0.01, 2, 50], 2, name="cispo")
    assert (slopes, clipped) == (pytest.approx([-0.02, -4, -10]), [False, False, True])


def test_the_estimators_of_the_divergence():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.4, 0.4, 0.2])
    k1, k2, k3 = (losses.divergence(policy.log(), reference.log(), name) for name in ("k1", "k2", "k3"))
    exact = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, (policy, reference))).item()
    assert [(policy * each).sum().item() for each in (k1, k3)] == pytest.approx([exact] * 2, rel=1e-4)
    assert (k2[0].item(), k3[0].item()) == pytest.approx((math.log(0.8) ** 2 / 2, 0.8 - 1 - math.log(0.8)), rel=1e-4)


@pytest.mark.parametrize(
    ("correction", "weights"),
    [
        ({"mode": "truncate"}, [2, 0.25, 1.5]),
        ({"mode": "truncate", "low": 0.5}, [2, 0.5, 1.5]),
        ({"mode": "mask", "low": 0.5}, [0, 0, 1.5]),
        ({"mode": "mask", "level": "sequence", "high": 1.2}, [0.75, 0.75, 0]),
    ],
)
def test_importance_weights_are_truncated_or_masked(correction, weights):
    trainer = torch.tensor([3, 0.25, 1.5]).log() - 2
    result, _ = losses.importance_weights(trainer, torch.full((3,), -2.0), [2, 1], method(correction=correction))
    assert result.tolist() == pytest.approx(weights)


@pytest.mark.parametrize(
    ("average", "weights"), [("sequence", [1 / 2, 1 / 8]), ("token", [1 / 5] * 2), ("constant", [1 / 20] * 2)]
)
def test_weights_make_responses_or_tokens_count_alike(average, weights):
    assert losses.token_weights(torch.tensor([1, 4]), method(loss_average=average)).tolist() == pytest.approx(weights)
