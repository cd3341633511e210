"""Real ranks with loss masks, with reference workers on other devices, and with a colocated generator."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from reprise.engines.orchestrator.batches import train_step, with_reference
from reprise.engines.rollout.groups import in_groups
from tests import reference
from tests.engines.trainers import papers
from tests.engines.trainers.batches import (
    FSDP,
    assert_same_gradients,
    assert_same_update,
    make_batches,
    trainers_gradients,
)
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import OPTIMIZER, Ranks, finished, pickled


def with_masked_tokens(sample):
    places = range(len(sample.response_ids))
    masked = [place for place in places[1:-1] if place % 4 in (1, 2)]
    logprobs = [sample.logprobs[place] for place in places if place not in masked]
    return replace(sample, masked_positions=masked, logprobs=logprobs, versions=[0] * len(logprobs))


def written_scores(model, sample):
    return papers.scores(model, sample)[
        [p for p in range(len(sample.response_ids)) if p not in sample.masked_positions]
    ]


@pytest.mark.parametrize(
    "layout",
    [{"context": 2, "micro_batch_tokens": 16}, FSDP, slow({"tensor": 2, "context": 2, "micro_batch_tokens": 16})],
    ids=str,
)
def test_tokens_that_the_model_did_not_write_are_read_and_carry_no_loss(tiny_models, layout):
    folder = tiny_models / "qwen3"
    model, whole = reference.load(folder), make_batches(folder, 1)[0]
    batch = [with_masked_tokens(each) for each in whole[1:]]  # and one response's reward has failed
    ratios = [(written_scores(model, each) - papers.sampled(each)).exp() for each in batch]
    expected = papers.over_sequences(
        list(map(papers.surrogate, ratios, [papers.standard_score(s, batch) for s in batch]))
    )
    ours, _ = trainers_gradients(folder, batch, **layout)
    assert_same_gradients(ours, reference.gradients(model, expected))


@pytest.mark.parametrize(
    ("backend", "layout", "copies"),
    [({}, {"data": 2}, 1), slow({}, {"data": 2, "pipeline": 2}, 3), (FSDP, {"data": 1}, 2)],
    ids=str,
)
def test_reference_workers_give_the_update_that_the_trainer_would_make_alone(tiny_models, backend, layout, copies):
    folder, algorithm = tiny_models / "qwen2", {"correction": {"mode": "none"}, "kl": {"coefficient": 0.5}}
    start, model = reference.load(folder), reference.load(folder)
    batch = [with_masked_tokens(each) for each in make_batches(folder, 1)[0]]

    def loss(model, part):
        gaps = [written_scores(model, each) - written_scores(start, each).detach() for each in part]
        gains = [
            papers.surrogate(gap.exp(), papers.standard_score(s, batch)) for gap, s in zip(gaps, part, strict=True)
        ]
        return papers.over_sequences(gains) - 0.5 * papers.over_sequences([(-gap).exp() + gap - 1 for gap in gaps])

    reference.train(model, [partial(loss, part=part) for part in (batch[:8], batch[8:])], OPTIMIZER)
    batch.insert(5, replace(batch[5], reward=None))  # it is neither scored nor trained
    trainer = {"algorithm": algorithm, "role": "trainer without reference", "updates_per_step": 2, "data": copies}
    with (
        Ranks(folder, role="reference worker", **backend, **layout) as worker,
        Ranks(folder, **trainer, **backend) as ranks,
    ):
        assert not ranks("has_reference")
        groups = [finished(with_reference(worker, group)) for group in in_groups(batch, pickled)]
        finished(train_step(ranks, groups, old_policy=worker))
        assert_same_update(ranks("weights"), reference.as_stored(model.named_parameters()), folder)


@pytest.mark.parametrize(
    ("model", "precision", "layout"),
    [
        ("qwen3", "float32", {}),
        ("moe", "bfloat16", {"expert": 2}),
        slow("moe", "bfloat16", {"expert": 2, "pipeline": 2}),
        ("qwen3", "float32", FSDP),
        slow("moe", "float32", FSDP | {"expert": 2}),
    ],
    ids=str,
)
def test_released_memory_is_free_and_training_goes_on_bit_for_bit(tiny_models, tmp_path, model, precision, layout):
    folder, algorithm = tiny_models / model, {"kl": {"coefficient": 0.1}}
    batches = make_batches(folder, 2)
    with Ranks(folder, precision, algorithm, **layout) as ranks:
        ranks.train(batches)
        expected = ranks("checksums")

    # Beside the weights, both hold two moments and a reference. Between steps, only Megatron holds gradients.
    share_of_weights = 1 / 3 if "backend" in layout else 1 / 4
    with Ranks(folder, precision, algorithm, **layout) as ranks:
        for batch in batches:
            ranks.train([batch])
            weights, held = ranks("weights"), ranks("bytes_held")
            ranks("release_memory", True)
            ranks("export", tmp_path)
            with_weights = ranks("bytes_held")
            ranks("release_memory", False)
            assert ranks("bytes_held") < 0.02 * held < with_weights < share_of_weights * held
            ranks("restore_memory")
        assert ranks("checksums") == expected
    written = load_file(next(tmp_path.glob("*.safetensors")))
    assert written.keys() == weights.keys()
    assert all(torch.equal(written[name], weights[name]) for name in weights)
