"""Every layout, on real ranks of both back ends over gloo, against transformers with plain autograd."""

from functools import cache, partial

import pytest
import torch

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.engines.models.config import read_family_config
from reprise.engines.models.flops import Work
from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    EQUAL_REWARDS,
    FSDP,
    READS_GRADIENTS,
    TEXT,
    assert_same_gradients,
    assert_same_update,
    gradients_of,
    make_batches,
)
from tests.engines.trainers.layouts import PAIRWISE, layouts, slow
from tests.engines.trainers.ranks import OPTIMIZER, Ranks


@cache
def expected_of(folder):
    batches, model = make_batches(folder, 3), reference.load(folder)
    logprobs = reference.logprobs(model, TEXT[:1], TEXT[1:])
    entropy = torch.cat([papers.entropy(model, each) for each in batches[0] if each.group != EQUAL_REWARDS]).mean()
    gradients = reference.gradients(model, papers.grpo(model, batches[0]))
    updates = reference.train(model, [partial(papers.grpo, batch=batch) for batch in batches], OPTIMIZER)
    return batches, logprobs, entropy.item(), gradients, updates, reference.as_stored(model.named_parameters())


@pytest.mark.parametrize(("model", "options"), layouts(quick=PAIRWISE), ids=str)
def test_logprobs_gradients_and_updates_equal_plain_autograd(tiny_models, model, options):
    folder = tiny_models / model
    batches, logprobs, entropy, gradients, updates, weights = expected_of(folder)

    with Ranks(folder, optimizer=READS_GRADIENTS, **options) as ranks:
        assert_same_gradients(gradients_of(ranks, folder, batches[0])[0], gradients)
        ranks.restart()
        error = reference.largest_difference(ranks("logprobs", TEXT), logprobs)
        metrics = ranks.train(batches)
        assert_same_update(ranks("weights"), weights, folder)

    print(f"log-probability error {error:.1e}")
    assert error < 1e-4
    assert metrics[0]["entropy"] == pytest.approx(entropy, rel=1e-4)
    for ours, theirs in zip(metrics, updates, strict=True):
        assert theirs["grad_norm"] > OPTIMIZER.max_grad_norm
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        assert 0 < ours["clip_share"] < 1


@pytest.mark.parametrize("options", [{}, {"share_prompts": False}, slow({"tensor": 2, "pipeline": 2}), FSDP], ids=str)
def test_a_step_computes_each_prompt_once_and_nothing_without_an_advantage(tiny_models, options):
    folder = tiny_models / "qwen3"
    (batch,) = make_batches(folder, 1)
    useful = [each for each in batch if each.group != EQUAL_REWARDS]
    read = {each.group: each for each in useful}.values() if options.get("share_prompts", True) else useful
    prompts = [Work.of(len(each.prompt_ids) - 1) for each in read]
    responses = [Work.of(len(each.logprobs), len(each.prompt_ids) - 1, len(each.logprobs)) for each in useful]
    work = sum(prompts + responses, Work())
    with Ranks(folder, **options) as ranks:
        ranks("count_tokens")
        (metrics,), tokens = ranks.train([batch]), ranks("tokens_seen")
    assert metrics["operations/trainer"] == 3 * work.operations(read_family_config(folder))
    assert tokens == work.tokens + work.tokens % options.get("tensor", 1)


@pytest.mark.slow
def test_smollm_agrees_with_transformers(smollm):
    tokenizer, model = Tokenizer(smollm), reference.load(smollm)
    (prompt,) = tokenizer.encode([tokenizer.render([{"role": "user", "content": "Why is the sky blue?"}])])
    response = reference.greedy(model, prompt, 32)
    text = prompt + response
    with Ranks(smollm) as ranks:
        assert ranks("first_choices", text)[-32:] == response
        error = reference.largest_difference(ranks("logprobs", text), reference.logprobs(model, text[:1], text[1:]))
    print(f"log-probability error {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"expert": 2},
        FSDP | {"expert": 2},
        slow({"data": 2}),
        slow({"expert": 2, "context": 2, "data": 2}),
        slow(FSDP | {"expert": 2, "data": 4}),
    ],
    ids=str,
)
def test_ranks_with_nothing_to_do_keep_in_step(tiny_models, options):
    folder = tiny_models / "moe"
    (batch,) = make_batches(folder, 1)
    with Ranks(folder, **options) as ranks:
        idle, busy = ranks.train([[each for each in batch if each.group == EQUAL_REWARDS], batch])
    assert idle["grad_norm"] == 0 < busy["grad_norm"]


@pytest.mark.parametrize(
    ("model", "options"),
    [slow("qwen3", {"data": 2}), ("moe", {"tensor": 2, "expert": 2}), slow("moe", FSDP | {"expert": 2})],
    ids=str,
)
def test_bfloat16_stays_close(tiny_models, model, options):
    batches, *_, updates, _ = expected_of(tiny_models / model)
    with Ranks(tiny_models / model, "bfloat16", **options) as ranks:
        (metrics,) = ranks.train(batches[:1])
    assert metrics["grad_norm"] == pytest.approx(updates[0]["grad_norm"], rel=0.1)


@pytest.mark.parametrize("options", [{}, FSDP], ids=str)
def test_master_weights_add_up_updates_that_bfloat16_cannot_hold(tiny_models, options):
    """A norm's weight is near 1, where bfloat16 moves in steps of 0.004 or more. No update is a fifth of that."""
    folder, name = tiny_models / "llama", "model.norm.weight"
    small = OPTIMIZER.model_copy(update={"learning_rate": 5e-4, "epsilon": 1e-8})
    (batch,), model = make_batches(folder, 1), reference.load(folder).bfloat16().float()
    before = model.state_dict()[name].clone()
    reference.train(model, [partial(papers.grpo, batch=batch)] * 12, small)
    with Ranks(folder, "bfloat16", optimizer=small, **options) as ranks:
        ranks.train([batch] * 12)
        moved = ranks("weights")[name] - before
    assert moved.any()
    assert torch.equal(moved.sign()[moved != 0], (model.state_dict()[name] - before).sign()[moved != 0])


def test_logits_exist_only_in_chunks_and_only_the_last_is_kept(tiny_models):
    folder, padded_vocabulary = tiny_models / "qwen3", 128
    with Ranks(folder) as ranks:
        made, kept = ranks("measured_scoring", 500)
    assert max(rows for rows, width in made if width == padded_vocabulary) == 2048 // padded_vocabulary
    weight = (7, padded_vocabulary)
    assert [each for each in kept if each[1] == padded_vocabulary and each != weight] == [(16, padded_vocabulary)]
