"""Supervised fine-tuning on real ranks, against the loss that transformers computes from `labels`."""

import random
from functools import cache, partial

import pytest
import torch

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.engines.models.config import read_family_config
from reprise.engines.models.flops import Work
from reprise.engines.orchestrator.batches import summed_loss
from tests import reference
from tests.engines.trainers.batches import (
    FSDP,
    READS_GRADIENTS,
    assert_same_gradients,
    assert_same_update,
    gradients_of,
)
from tests.engines.trainers.layouts import PAIRWISE, layouts, slow
from tests.engines.trainers.ranks import OPTIMIZER, SFT, Ranks, finished
from tests.engines.trainers.test_fsdp import assert_moved_alike, trained_and_exported
from tests.tiny_models import VOCABULARY

IGNORED = -100


def example(prompt, response, mask=None):
    return Prompt(0, "", prompt, "", response_ids=response, loss_mask=mask or [True] * len(response))


def make_examples(source):
    """Two system prompts, a prompt that starts another, two equal prompts, one of one token, and later turns."""

    def tokens(length):
        return [source.randrange(VOCABULARY) for _ in range(length)]

    first, second, question = tokens(12), tokens(7), tokens(4)
    prompts = [first + tokens(3), second + tokens(5), first + question, first, second + tokens(1), tokens(1)]
    single = [example(prompt, tokens(source.randint(1, 9))) for prompt in [*prompts, first + question]]
    return [*single, example(first + tokens(2), tokens(11), [True] * 3 + [False] * 6 + [True] * 2)]


def cross_entropy(model, examples):
    width = max(len(each.token_ids) + len(each.response_ids) for each in examples)
    ids, labels = torch.zeros(len(examples), width, dtype=torch.long), torch.full((len(examples), width), IGNORED)
    for row, each in enumerate(examples):
        start, end = len(each.token_ids), len(each.token_ids) + len(each.response_ids)
        ids[row, :end] = torch.tensor([*each.token_ids, *each.response_ids])
        labels[row, start:end] = ids[row, start:end].where(torch.tensor(each.loss_mask), IGNORED)
    return model(input_ids=ids, labels=labels).loss


@cache
def expected_of(folder):
    source, model = random.Random(0), reference.load(folder)
    batches = [make_examples(source) for _ in range(2)]
    gradients = reference.gradients(model, cross_entropy(model, batches[0]))
    updates = reference.train(model, [partial(cross_entropy, examples=each) for each in batches], OPTIMIZER)
    return batches, gradients, updates, reference.as_stored(model.named_parameters())


@pytest.mark.parametrize(
    ("model", "options"),
    layouts(quick=[PAIRWISE[4], PAIRWISE[8]]),
    ids=str,
)
def test_loss_gradients_and_updates_equal_transformers(tiny_models, model, options):
    folder = tiny_models / model
    batches, gradients, updates, weights = expected_of(folder)

    with Ranks(folder, algorithm=SFT, optimizer=READS_GRADIENTS, **options) as ranks:
        assert_same_gradients(gradients_of(ranks, folder, batches[0])[0], gradients)
        ranks.restart(SFT)
        summed = finished(summed_loss(ranks, batches[0]))
        metrics = ranks.train(batches)
        assert_same_update(ranks("weights"), weights, folder)

    assert summed / metrics[0]["trained_tokens"] == pytest.approx(updates[0]["loss"], rel=1e-5)
    for ours, theirs in zip(metrics, updates, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


def test_qwen3_5_which_can_share_no_prefix_trains_as_in_transformers(unmapped_models, tmp_path):
    folder = unmapped_models / "qwen3.5"
    batch, model = make_examples(random.Random(0)), reference.load(folder)
    reference.train(model, [partial(cross_entropy, examples=batch)], OPTIMIZER)
    _, export = trained_and_exported(folder, [batch], tmp_path, algorithm=SFT)
    assert_moved_alike(
        export, {name: each for name, each in model.named_parameters() if ".visual." not in name}, folder
    )


@pytest.mark.slow
def test_adapters_train_as_in_peft(tiny_models, tmp_path):
    from peft import PeftModel

    folder, options = tiny_models / "qwen3", {"lora": {"rank": 4, "targets": ["q_proj"]}, "algorithm": SFT}
    batches = expected_of(folder)[0]
    _, untrained = trained_and_exported(folder, [], tmp_path / "before", **options)
    _, export = trained_and_exported(folder, batches, tmp_path, **options)
    theirs = PeftModel.from_pretrained(reference.load(folder), untrained / "adapter", is_trainable=True)
    reference.train(theirs, [partial(cross_entropy, examples=each) for each in batches], OPTIMIZER)
    merged = theirs.merge_and_unload().named_parameters()
    assert_moved_alike(export, {name: each for name, each in merged if "q_proj" in name}, folder)


@pytest.mark.parametrize("options", [{}, slow(FSDP)], ids=str)
def test_a_shared_system_prompt_is_computed_once(tiny_models, options):
    folder, system = tiny_models / "qwen3", list(range(10, 90))
    examples = [example([*system, question, 3], [7, 1]) for question in range(8)]
    with Ranks(folder, algorithm=SFT, **options) as ranks:
        (metrics,) = ranks.train([examples])
    work = sum([Work.of(4, after=len(system) - 1, logits=2)] * 8, Work.of(len(system) - 1))
    assert metrics["operations/trainer"] == 3 * work.operations(read_family_config(folder))
