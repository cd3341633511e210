"""Each algorithm's gradient on real ranks, against autograd on its paper's formula."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from reprise.artifacts.errors import EngineError
from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    READS_GRADIENTS,
    assert_same_gradients,
    assert_same_update,
    gradients_of,
    make_batches,
    trainers_gradients,
)
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import OPTIMIZER, Ranks

# Responses are spread over copies and micro-batches, and each is cut between two ranks.
SPREAD = {"data": 2, "context": 2, "micro_batch_tokens": 16}


@pytest.fixture(scope="module")
def folder(tiny_models):
    return tiny_models / "qwen3"


@pytest.fixture(scope="module")
def batches(folder):
    return make_batches(folder, 3)


@pytest.fixture(scope="module")
def spread(folder):
    """Each test restarts these ranks with its own algorithm."""
    with Ranks(folder, **SPREAD) as ranks:
        yield ranks


def dual_clipped(model, batch):
    terms = []
    for each in batch:
        advantage = papers.standard_score(each, batch)
        term = papers.surrogate(papers.ratio(model, each), advantage)
        terms.append(term.clamp(min=1.1 * advantage) if advantage < 0 else term)
    return papers.over_sequences(terms)


def with_entropy(model, batch):
    return papers.grpo(model, batch) + 0.3 * papers.over_sequences([papers.entropy(model, each) for each in batch])


def corrected(model, batch, weight):
    """Yao et al., 2025: PPO's ratio is to the trainer's old policy, and a weight leads from the generator to that."""
    terms = []
    for each in batch:
        now = papers.scores(model, each)
        term = papers.surrogate((now - now.detach()).exp(), papers.standard_score(each, batch))
        terms.append(weight(papers.ratio(model, each).detach()) * term)
    return papers.over_sequences(terms)


CASES = {
    "dapo": ({"name": "dapo"}, papers.dapo),
    "dr_grpo": ({"name": "dr_grpo"}, papers.dr_grpo),
    "gspo": (
        {"name": "gspo", "clip_low": 0.03, "clip_high": 0.04, "correction": {"mode": "in_ratio"}},
        partial(papers.gspo, low=0.03, high=0.04),
    ),
    "cispo": ({"name": "cispo", "clip_high": 0.1}, partial(papers.cispo, high=0.1)),
    "rloo": (
        {"name": "rloo", "kl": {"coefficient": 0.2}, "correction": {"mode": "none"}},
        lambda model, batch: papers.rloo(model, batch, model, 0.2),
    ),
    "reinforce_pp": (
        {"name": "reinforce_pp", "kl": {"coefficient": 0.2}},
        lambda model, batch: papers.reinforce_pp(model, batch, model, 0.2),
    ),
    "dual clip": ({"dual_clip": 1.1}, dual_clipped),
    "entropy": ({"entropy_bonus": 0.3}, with_entropy),
    "truncate": (
        {"correction": {"mode": "truncate", "high": 1.1}},
        partial(corrected, weight=lambda ratio: ratio.clamp(max=1.1)),
    ),
    "mask": (
        {"correction": {"mode": "mask", "low": 0.6, "high": 1.5, "level": "sequence"}},
        partial(corrected, weight=lambda ratio: ratio.prod() * (0.6 < ratio.prod() < 1.5)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_the_papers(folder, batches, spread, case):
    algorithm, paper = CASES[case]
    model = reference.load(folder)
    if case == "entropy":  # it needs the whole vocabulary, which tensor ranks divide
        ours, _ = trainers_gradients(folder, batches[0], algorithm=algorithm, tensor=2)
    else:
        spread.restart(algorithm, READS_GRADIENTS)
        ours, _ = gradients_of(spread, folder, batches[0])
    assert_same_gradients(ours, reference.gradients(model, paper(model, batches[0])))


@pytest.mark.parametrize(
    ("estimator", "formula", "layout"),
    [
        ("k1", lambda ratio: -ratio.log(), {}),
        slow("k2", lambda ratio: ratio.log() ** 2 / 2, {"pipeline": 2, "micro_batch_tokens": 40}),
        ("k3", lambda ratio: ratio - ratio.log() - 1, {"tensor": 2, "overlap_gather": True}),
    ],
)
def test_the_divergence_is_from_the_starting_model(folder, batches, estimator, formula, layout):
    start, model = reference.load(folder), reference.load(folder)

    def divergences(model, batch):
        return [formula((papers.scores(start, each).detach() - papers.scores(model, each)).exp()) for each in batch]

    def loss(model, batch):
        return papers.grpo(model, batch) - 0.5 * papers.over_sequences(divergences(model, batch))

    reference.train(model, [partial(loss, batch=batch) for batch in batches], OPTIMIZER)
    with Ranks(folder, algorithm={"kl": {"coefficient": 0.5, "estimator": estimator}}, **layout) as ranks:
        ranks.train(batches)
        assert_same_update(ranks("weights"), reference.as_stored(model.named_parameters()), folder)
        (metrics,) = ranks.train(batches[:1])
    assert metrics["kl"] == pytest.approx(torch.cat(divergences(model, batches[0])).mean().item(), rel=1e-3)


def test_no_reference_is_loaded_without_a_divergence(batches, spread):
    spread.restart()
    assert not spread("has_reference")
    assert "kl" not in spread.train(batches[:1])[0]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        slow("qwen3", {"micro_batch_tokens": 1}),
        ("llama", {"data": 2, "overlap_gather": True}),
        slow("moe", {"expert": 2, "pipeline": 2, "overlap_gather": True, "micro_batch_tokens": 30}),
    ],
    ids=str,
)
def test_each_update_of_a_step_divides_by_its_own_tokens_and_follows_the_schedule(tiny_models, model, layout):
    folder = tiny_models / model
    batches, model = make_batches(folder, 3), reference.load(folder)
    schedule = OPTIMIZER.model_copy(update={"warmup_steps": 1, "decay": "cosine"})
    rates = [0.005, 0.01, *(0.005 * (1 + math.cos(math.pi * n / 4)) for n in range(4))]
    halves = [partial(papers.dapo, batch=batch, part=part) for batch in batches for part in (slice(8), slice(8, None))]
    reference.train(model, halves, schedule, rates)

    with Ranks(folder, algorithm={"name": "dapo"}, optimizer=schedule, steps=3, updates_per_step=2, **layout) as ranks:
        assert [each["learning_rate"] for each in ranks.train(batches)] == pytest.approx(rates[::2])
        assert_same_update(ranks("weights"), reference.as_stored(model.named_parameters()), folder)


def test_a_later_updates_ratio_is_to_the_weights_that_the_step_began_with(folder, batches):
    start, model, batch = reference.load(folder), reference.load(folder), batches[0]

    def loss(model, part):
        ratios = [(papers.scores(model, each) - papers.scores(start, each).detach()).exp() for each in part]
        advantages = [papers.standard_score(each, batch) for each in part]
        return papers.over_sequences(list(map(papers.surrogate, ratios, advantages)))

    reference.train(model, [partial(loss, part=part) for part in (batch[:8], batch[8:])], OPTIMIZER)
    with Ranks(
        folder, algorithm={"correction": {"mode": "none"}}, updates_per_step=2, data=2, micro_batch_tokens=16
    ) as ranks:
        assert ranks.train([batch])[0]["clip_share"] > 0
        assert_same_update(ranks("weights"), reference.as_stored(model.named_parameters()), folder)


def test_a_users_loss_and_advantage_are_used_and_see_every_response(folder, batches, spread, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def advantage(outcomes): return outcomes.rewards\n"
        "def loss(tokens, method): return -(tokens.advantages - 0.25) * tokens.logprobs\n"
    )
    algorithm = {key: f"{tmp_path}/mine.py:{key}" for key in ("advantage", "loss")}
    model = reference.load(folder)
    expected = papers.over_sequences([(each.reward - 0.25) * papers.scores(model, each) for each in batches[0]])
    spread.restart(algorithm, READS_GRADIENTS)
    ours, _ = gradients_of(spread, folder, batches[0])
    assert_same_gradients(ours, reference.gradients(model, expected))


def test_a_users_advantage_gets_the_whole_batchs_penalties_and_may_differ_by_token(folder, batches, spread, tmp_path):
    (tmp_path / "by_token.py").write_text(
        "def advantage(outcomes):\n"
        "    return outcomes.rewards.repeat_interleave(outcomes.lengths) + outcomes.penalties.flip(0)\n"
    )
    kl = {"coefficient": 0.5, "applied_to": "reward"}
    model, batch = reference.load(folder), batches[0]
    penalties = [0.5 * (papers.sampled(each) - papers.scores(model, each).detach()) for each in batch]
    flipped = torch.cat(penalties).flip(0).split([len(own) for own in penalties])
    terms = [
        (each.reward - own.sum() + others) * papers.scores(model, each)
        for each, own, others in zip(batch, penalties, flipped, strict=True)
    ]
    algorithm = {"advantage": f"{tmp_path}/by_token.py:advantage", "kl": kl, "correction": {"mode": "none"}}
    spread.restart(algorithm, READS_GRADIENTS)
    ours, _ = gradients_of(spread, folder, batch)
    assert_same_gradients(ours, reference.gradients(model, papers.over_sequences(terms)))


def test_no_collective_carries_a_value_for_each_token_of_the_batch(batches, spread):
    spread.restart({"name": "reinforce_pp", "kl": {"coefficient": 0.2}})
    spread("record_collectives")
    spread.train(batches[:1])
    sizes = {size for dtype, size in spread("collectives") if dtype == "float"}
    assert len(batches[0]) in sizes
    assert sum(len(each.logprobs) for each in batches[0]) not in sizes


def test_ranks_without_a_response_take_part(folder, batches):
    model, batch = reference.load(folder), batches[0][:2]
    algorithm = {"name": "reinforce_pp", "kl": {"coefficient": 0.2}}
    ours, _ = trainers_gradients(folder, batch, algorithm=algorithm, data=3, pipeline=2)
    assert_same_gradients(ours, reference.gradients(model, papers.reinforce_pp(model, batch, model, 0.2)))


@pytest.mark.parametrize(
    "layout", [{"data": 2, "overlap_gather": True}, slow({"data": 2, "pipeline": 2, "overlap_gather": True})], ids=str
)
def test_a_gradient_that_is_not_finite_is_skipped_and_counted_until_it_is_too_often(folder, batches, layout, tmp_path):
    # Its value is finite. Its slope is not, at a log-probability of the generator's that is exactly 0.
    (tmp_path / "steep.py").write_text(
        "from reprise.engines.rl.losses import ppo\n"
        "def loss(tokens, method):\n"
        "    zero = (tokens.logprobs - tokens.logprobs.detach() + (tokens.old_logprobs != 0)).sqrt() * 0\n"
        "    return ppo(tokens, method).losses + zero\n"
    )
    spoilt = [replace(batches[2][0], logprobs=[0.0] * len(batches[2][0].logprobs)), *batches[2][1:]]
    model = reference.load(folder)
    reference.train(model, [partial(papers.grpo, batch=batch) for batch in batches[:2]], OPTIMIZER)

    with Ranks(folder, algorithm={"loss": f"{tmp_path}/steep.py:loss"}, **layout) as ranks:
        metrics = ranks.train([spoilt, spoilt, batches[0], spoilt, batches[1], spoilt, spoilt])
        assert_same_update(ranks("weights"), reference.as_stored(model.named_parameters()), folder)
        with pytest.raises(EngineError, match="3 updates in a row had no finite"):
            ranks.train([spoilt])
    assert [each["skipped_updates"] for each in metrics] == [1, 2, 2, 3, 3, 4, 5]
    assert all(math.isfinite(value) for each in metrics for value in each.values())
